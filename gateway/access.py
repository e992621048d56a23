"""Who may call: API keys, and a way in for Copilot, which can't send one."""

import hashlib
import hmac
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.errors import ApiError
from gateway.settings import HttpSettings

OPEN_PATHS = ("/health",)
# All that a Copilot key opens. It travels in a URL, where proxies may log it, so it is not an API key.
COPILOT_PATH = re.compile(r"/copilot/([^/]+)(/v1/engines/.+/completions|/copilot_internal/v2/token)")


class CheckKeys:
    """Also names the request's owner. Owners share no session, or one could tell from timing what another sent."""

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app, self._keys, self._copilot_keys = app, settings.api_key, settings.copilot_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        if copilot := COPILOT_PATH.fullmatch(scope["path"]):
            allowed, cure = _is_among(copilot[1], self._copilot_keys), "The URL must have a --copilot-key."
            key, scope = f"{copilot[1]} {key}", {**scope, "path": copilot[2]}
        else:
            allowed = not self._keys or _is_among(key, self._keys) or scope["path"] in OPEN_PATHS
            cure = "Send it as 'Authorization: Bearer KEY'."
        if not allowed:
            error = ApiError(401, "invalid_api_key", f"The key is missing or wrong. {cure}")
            return await error.response()(scope, receive, send)
        return await self._app({**scope, "owner": _digest(key).hex()}, receive, send)


def _is_among(key: str, keys: Iterable[str]) -> bool:
    return sum(hmac.compare_digest(_digest(key), _digest(known)) for known in keys) > 0


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
