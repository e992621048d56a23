"""GET /v1/models, /health, /livez, /swarm and /metrics."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway import metrics
from gateway.catalog import Catalog
from gateway.errors import ApiError
from gateway.offers import Offer
from swarm_core.blocks import format_blocks

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> JSONResponse:
    catalog: Catalog = request.app.state.catalog
    offers = catalog.by_name()
    aliased = {alias: offers[model] for alias, model in catalog.names.aliases(list(offers)).items()}
    models = [_describe(offer) | {"id": name} for name, offer in (offers | aliased).items()]
    return JSONResponse({"object": "list", "data": models})


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> JSONResponse:
    return JSONResponse(_describe(request.app.state.catalog.find(name))) if name else await list_models(request)


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> JSONResponse:
    catalog: Catalog = request.app.state.catalog
    if catalog.healthy:
        return JSONResponse({"status": "ok"})
    reasons = [
        f"No server holds blocks {format_blocks(*offer.missing_blocks)} of {name}."
        for name, offer in catalog.offers.items()
    ]
    error = ApiError(503, "model_unavailable", " ".join(reasons) or "The gateway has no model yet.")
    return JSONResponse({"status": "unavailable", **error.body()}, error.status)


@router.api_route("/livez", methods=["GET", "HEAD"])
async def alive() -> JSONResponse:
    """Whatever the swarm's state, which restarting the gateway would not mend."""
    return JSONResponse({"status": "alive"})


@router.get("/metrics")
async def scrape(request: Request) -> Response:
    for offer in request.app.state.catalog.offers.values():
        offer.meter.read_engine()
    return Response(await asyncio.to_thread(metrics.exposition), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/swarm")
async def swarm(request: Request) -> JSONResponse:
    return JSONResponse(request.app.state.catalog.describe())


def _describe(offer: Offer) -> dict[str, Any]:
    owner, slash, _ = offer.model.id.partition("/")
    return {
        "id": offer.model.id,
        "object": "model",
        "created": offer.model.created,
        "owned_by": owner if slash else "swarmgate",
        "max_model_len": offer.context,
        "chat": offer.model.template is not None,
        **({"parent": offer.engine.ends.checkpoint.name} if offer.adapter else {}),
    }
