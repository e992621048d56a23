"""What the gateway has of each model and adapter, and under which names."""

import logging
from typing import Any, NamedTuple

from gateway.meter import Meter
from gateway.model import Model
from swarm_core.generation.engine import Engine
from swarm_core.sessions.pool import Pool
from swarm_core.sessions.ring import Ring

log = logging.getLogger(__name__)

MOST_ADAPTERS = 256


class Offer(NamedTuple):
    model: Model
    ring: Ring
    engine: Engine
    pool: Pool
    meter: Meter
    adapter: str = ""  # A fingerprint. An adapter's offer shares all but its model's id with its base's.

    @property
    def missing_blocks(self) -> list[range]:
        return self.engine.missing_blocks(self.adapter)

    @property
    def context(self) -> int:
        return self.engine.context(self.adapter)

    def describe(self) -> dict[str, Any]:
        return {
            "requests": {"running": len(self.engine.admission.running), "waiting": len(self.engine.admission.waiting)},
            "computed": dict(self.engine.laps.counts),
            "routes": self.ring.describe_routes(),
        }


class Adapted:
    """The adapters that servers have named. They stay when their servers go, as models do."""

    def __init__(self) -> None:
        self._offers: dict[str, Offer] = {}
        self._clashes: set[str] = set()

    def update(self, models: dict[str, Offer]) -> dict[str, Offer]:
        """A name goes to other weights only once those that had it can't be served."""
        for base in models.values():
            for name, adapter in base.ring.roster.adapters.items():
                known = models.get(name) or self._offers.get(name)
                if known and known.ring is base.ring and known.adapter == adapter:
                    continue
                if known and (name in models or not known.missing_blocks):
                    self._tell_of_clash(name, base)
                elif known or len(self._offers) < MOST_ADAPTERS:
                    self._offers[name] = base._replace(model=base.model.under(name), adapter=adapter)
        return {name: offer for name, offer in self._offers.items() if name not in models}

    def _tell_of_clash(self, name: str, base: Offer) -> None:
        if name not in self._clashes and len(self._clashes) < MOST_ADAPTERS:
            self._clashes.add(name)
            log.warning("An adapter of %s goes unused, since its name %r is taken. Rename it.", base.model.id, name)
