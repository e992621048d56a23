"""What a request is served with: its model, the gateway's settings, and its place in the session pool."""

from typing import NamedTuple

from starlette.requests import Request

from gateway.catalog import Catalog
from gateway.offers import Offer
from gateway.settings import HttpSettings
from swarm_core.generation.jobs import Tenant


class Context(NamedTuple):
    offer: Offer
    settings: HttpSettings
    tenant: Tenant


def context_of(request: Request, model: str | None, typing: bool = False) -> Context:
    """`typing` is for the routes that editors call."""
    catalog: Catalog = request.app.state.catalog
    offer = catalog.find(model, completes=typing)
    return Context(offer, catalog.settings, Tenant(offer.pool, request.scope["owner"], typing, offer.adapter))
