"""The ASGI application."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from gateway.access import CheckKeys
from gateway.catalog import Catalog
from gateway.errors import ApiError, error_response
from gateway.origin import RefuseForeignOrigins
from gateway.routes import chat, completions, editors, embeddings, infill, responses, status, tokens
from swarm_core.errors import SwarmgateError


def build_app(catalog: Catalog) -> FastAPI:
    # No generated docs: their page loads scripts from elsewhere.
    app = FastAPI(title="Swarmgate", openapi_url=None)
    app.state.catalog = catalog
    for dialect in (chat, completions, responses, embeddings, editors, infill, tokens, status):
        app.include_router(dialect.router)
    for kind in (ApiError, SwarmgateError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    app.add_middleware(CheckKeys, settings=catalog.settings)
    app.add_middleware(RefuseForeignOrigins)
    return app
