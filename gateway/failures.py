"""What a client is told of an exception, and what the log is."""

import logging
import traceback

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.errors import ApiError, invalid
from swarm_core.errors import OverloadedError, UnavailableError
from swarm_core.generation.sampling import DeadEndError

log = logging.getLogger(__name__)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UnavailableError):
        return ApiError(503, "model_unavailable", str(error))
    if isinstance(error, OverloadedError):
        return ApiError(429, "overloaded", str(error))
    if isinstance(error, DeadEndError):
        return invalid(None, str(error))
    # Without the exception's message, which may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return ApiError(500, "internal_error", "The gateway failed on this request. Its log has the cause.")


async def error_response(request: Request, error: Exception) -> JSONResponse:
    if not isinstance(error, HTTPException):
        return as_api_error(error).response()
    message = f"{request.method} {request.url.path[:200]}: {error.detail}. The API's base URL ends in /v1."
    return JSONResponse(ApiError(error.status_code, "unknown_route", message).body(), error.status_code, error.headers)
