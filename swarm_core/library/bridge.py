"""Blocking calls into an engine whose event loop runs on another thread."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Sequence

from torch import Tensor

from swarm_core.errors import SwarmgateError
from swarm_core.generation.engine import Engine
from swarm_core.generation.jobs import Tenant
from swarm_core.generation.passes import logits_from
from swarm_core.sessions.pool import Pool

CLOSED = "This model was closed. Load it again with from_pretrained()."


class Bridge:
    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self.engine, self._loop = engine, loop
        self._closed = False

    def logits(self, wanted: Sequence[tuple[Sequence[int], int]], pool: Pool) -> list[Tensor]:
        if self._closed or self._loop.is_closed():
            raise SwarmgateError(CLOSED)
        call = asyncio.run_coroutine_threadsafe(logits_from(self.engine, wanted, Tenant(pool)), self._loop)
        try:
            while not concurrent.futures.wait([call], 0.2).done:
                if self._closed or self._loop.is_closed():
                    break
            if not call.done() or call.cancelled():
                raise SwarmgateError(CLOSED)
            return call.result()
        finally:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                call.cancel()

    def empty(self, pool: Pool) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.engine.empty, pool)

    def close(self) -> None:
        """Calls under way, and later ones, raise."""
        self._closed = True
