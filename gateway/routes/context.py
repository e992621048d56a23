"""What a request is served with: its model, the gateway's settings, and its place in the session pool."""

import hashlib
from typing import NamedTuple

from starlette.requests import Request

from gateway.catalog import Catalog, Offer
from gateway.settings import HttpSettings
from swarm_core.generation.jobs import Tenant


class Context(NamedTuple):
    offer: Offer
    settings: HttpSettings
    tenant: Tenant


def context_of(request: Request, model: str | None, typing: bool = False) -> Context:
    catalog: Catalog = request.app.state.catalog
    offer = catalog.find(model)
    # Callers with different keys share no session, or one could tell from the timing what another had sent.
    owner = hashlib.sha256(request.headers.get("authorization", "").encode()).hexdigest()
    return Context(offer, catalog.settings, Tenant(offer.pool, owner, typing))
