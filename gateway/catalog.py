"""The models that a gateway offers, kept in step with the swarm."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

from gateway.errors import ApiError
from gateway.model import Model
from swarm_core.errors import SwarmgateError
from swarm_core.generation.engine import Engine, UnavailableError
from swarm_core.kernels.team import Team
from swarm_core.models.checkpoint import Checkpoint
from swarm_core.models.hub import HubFiles
from swarm_core.net.node import Node
from swarm_core.progress import Progress
from swarm_core.routing.directory import Servers, commit_in_use, read_directory
from swarm_core.sessions.ring import Ring

log = logging.getLogger(__name__)

DEFAULT_ALIASES = ("", "codegen", "copilot-codex", "fastertransformer", "py-model")  # Built into editor plugins.
POLL_S, POLL_WHILE_INCOMPLETE_S = 5.0, 0.5
RETRY_LOAD_S = 60


class Offer(NamedTuple):
    model: Model
    ring: Ring
    engine: Engine


class Catalog:
    def __init__(self, node: Node, threads: int, progress: Progress) -> None:
        self.offers: dict[str, Offer] = {}  # By model id. The first is the default.
        self._node, self._progress = node, progress
        self._team, self._thread = Team(threads), ThreadPoolExecutor(1, "ends")
        self._noticed: set[str] = set()

    @property
    def healthy(self) -> bool:
        return any(not offer.engine.missing_blocks for offer in self.offers.values())

    def find(self, name: str | None) -> Offer:
        """By id, or by id without its owner, in any case."""
        if not self.offers:
            raise UnavailableError("The gateway has no model yet. Wait while it loads one, or start a server.")
        if name in self.offers:
            return self.offers[name]
        wanted = (name or "").lower()
        for model_id, offer in self.offers.items():
            if wanted in (model_id.lower(), model_id.rpartition("/")[2].lower()):
                return offer
        if wanted in DEFAULT_ALIASES:
            return next(iter(self.offers.values()))
        message = f"The model {(name or '')[:200]!r} does not exist. This server has: {', '.join(self.offers)}."
        raise ApiError(404, "model_not_found", message, "model")

    async def run(self, chosen: Sequence[Checkpoint]) -> NoReturn:
        """Offer the chosen models or, with none chosen, every hub model that the swarm's servers name."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for checkpoint in chosen:
                    await self._add(checkpoint, tasks)
                while True:
                    directory = await read_directory(self._node)
                    for offer in self.offers.values():
                        offer.ring.meet(directory)
                    self._notice(directory, None if chosen else tasks)
                    incomplete = not self.offers or any(offer.engine.missing_blocks for offer in self.offers.values())
                    await asyncio.sleep(POLL_WHILE_INCOMPLETE_S if incomplete else POLL_S)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            for offer in self.offers.values():
                offer.engine.stop()

    def _notice(self, directory: Servers, loading: asyncio.TaskGroup | None) -> None:
        offered = {offer.model.fingerprint for offer in self.offers.values()}
        for record in directory.values():
            if record.fingerprint in offered or record.fingerprint in self._noticed:
                continue
            self._noticed.add(record.fingerprint)
            if record.model in self.offers:
                log.warning(
                    "Some servers hold other weights called %r than this gateway. They go unused.", record.model
                )
            elif loading and (commit := commit_in_use(directory, record.model)):
                loading.create_task(self._add_from_hub(record.model, commit, record.fingerprint, loading))
            elif loading:
                log.warning(
                    "Servers hold %r from a folder. To offer it, give this gateway --model FOLDER.", record.model
                )

    async def _add_from_hub(self, name: str, commit: str, fingerprint: str, tasks: asyncio.TaskGroup) -> None:
        try:
            # HubFiles, whatever the name looks like: a peer must not make us open a local path.
            await self._add(await asyncio.to_thread(lambda: Checkpoint(HubFiles(name, commit))), tasks)
        except Exception as error:  # One model's trouble must not stop the others.
            log.warning("Can't offer %r: %s", name, error, exc_info=not isinstance(error, SwarmgateError))
            await asyncio.sleep(RETRY_LOAD_S)
            self._noticed.discard(fingerprint)

    async def _add(self, checkpoint: Checkpoint, tasks: asyncio.TaskGroup) -> None:
        model = await asyncio.to_thread(Model, checkpoint, self._team, self._progress)
        if model.id in self.offers:
            raise SwarmgateError(f"Two models are called {model.id}. Offer one of them, or rename its folder.")
        if same := next((o.model.id for o in self.offers.values() if o.model.fingerprint == model.fingerprint), None):
            raise SwarmgateError(f"{model.id} has the same weights as {same}. Offer one of them.")
        ring = Ring(self._node, model.fingerprint, model.ends.width)
        engine = Engine(model.id, model.ends, ring, self._thread)
        self.offers[model.id] = Offer(model, ring, engine)
        tasks.create_task(engine.run())
