"""Every route, as one ASGI application. It checks nobody: `door.py` goes in front."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway import web
from gateway.catalog import Catalog
from gateway.errors import ApiError
from gateway.failures import as_api_error, error_response
from gateway.routes import chat, completions, editors, embeddings, infill, responses, status, tokens
from swarm_core.errors import SwarmgateError


def build_api(catalog: Catalog) -> FastAPI:
    # No generated docs: their page loads scripts from elsewhere.
    app = FastAPI(title="Swarmgate", openapi_url=None)
    app.state.catalog = catalog
    for dialect in (chat, completions, responses, embeddings, editors, infill, tokens, status, web):
        app.include_router(dialect.router)
    for kind in (ApiError, SwarmgateError, HTTPException):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(_AnswerBugs)
    return app


class _AnswerBugs:
    """Starlette's handler for any exception raises it again, and the server would log it a second time."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def watch(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception as error:
            response = as_api_error(error).response()
            if not started:
                await response(scope, receive, send)
