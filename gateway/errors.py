"""Errors in OpenAI's shape."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from swarm_core.errors import OverloadedError, UnavailableError
from swarm_core.generation.sampling import DeadEndError

log = logging.getLogger(__name__)

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, HEADERS.get(self.status))


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_value", message, param)


def unsupported(param: str, cure: str = "Leave it out.") -> ApiError:
    return ApiError(400, "unsupported_parameter", f"This server does not support '{param}' as given. {cure}", param)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UnavailableError):
        return ApiError(503, "model_unavailable", str(error))
    if isinstance(error, OverloadedError):
        return ApiError(429, "overloaded", str(error))
    if isinstance(error, DeadEndError):
        return invalid(None, str(error))
    log.error("A request failed", exc_info=error)
    return ApiError(500, "internal_error", "The gateway failed on this request. Its log has the cause.")


async def error_response(request: Request, error: Exception) -> JSONResponse:
    if not isinstance(error, HTTPException):
        return as_api_error(error).response()
    message = f"{request.method} {request.url.path[:200]}: {error.detail}. The API's base URL ends in /v1."
    return JSONResponse(ApiError(error.status_code, "unknown_route", message).body(), error.status_code, error.headers)
