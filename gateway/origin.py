"""Refuse requests from web pages.

Bodies are read as JSON whatever their content type, for `curl -d`. So a page on any site could post one
without the browser asking first, were it not for this.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.errors import ApiError


class RefuseForeignOrigins:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope) if scope["type"] == "http" else Headers()
        if "origin" in headers and not _is_own(headers["origin"], headers.get("host")):
            error = ApiError(403, "foreign_origin", "Requests from web pages are refused. Send no Origin header.")
            await error.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _is_own(origin: str, host: str | None) -> bool:
    try:
        url = urlsplit(origin)
        if url.hostname != "localhost":
            ipaddress.ip_address(url.hostname or "")  # Any site can point a name of its own at this machine.
    except ValueError:
        return False
    return url.netloc == host
