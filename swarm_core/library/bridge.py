"""Blocking calls into an engine whose event loop runs on another thread."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from torch import Tensor

from swarm_core.errors import SwarmgateError
from swarm_core.generation.engine import Engine
from swarm_core.generation.jobs import Tenant
from swarm_core.generation.passes import logits_from
from swarm_core.sessions.deriving import Piece
from swarm_core.sessions.pool import Pool

CLOSED = "This model was closed. Load it again with from_pretrained()."
Result = TypeVar("Result")


class Bridge:
    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop, adapter: str = "") -> None:
        self.engine, self._loop, self._adapter = engine, loop, adapter
        self._closed = False

    @property
    def context(self) -> int:
        return self.engine.context(self._adapter)

    def logits(self, wanted: Sequence[tuple[Sequence[int], int]], pool: Pool) -> list[Tensor]:
        return self._call(logits_from, self.engine, wanted, Tenant(pool, adapter=self._adapter))

    def look_up(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self._call(self.engine.compute, self.engine.ends.look_up, tokens)
        return rows

    def forward(self, hidden: Tensor) -> tuple[Tensor, list[Piece]]:
        whole = Piece(range(self.engine.ends.checkpoint.block_count), hidden)
        return self._call(self.engine.deriving.forward, whole, self._adapter, self.engine.limits.recovery_timeout)

    def backward(self, pieces: list[Piece], gradient: Tensor) -> Tensor:
        patience = self.engine.limits.recovery_timeout
        return self._call(self.engine.deriving.backward, pieces, gradient, self._adapter, patience)

    def empty(self, pool: Pool) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.engine.admission.empty, pool)

    def close(self) -> None:
        """Calls under way, and later ones, raise."""
        self._closed = True

    def _call(self, function: Callable[..., Coroutine[Any, Any, Result]], *arguments: Any) -> Result:
        if self._closed or self._loop.is_closed():
            raise SwarmgateError(CLOSED)
        call = asyncio.run_coroutine_threadsafe(function(*arguments), self._loop)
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
