"""The decoding loop. Requests that share servers go round the ring together, in as many laps as keep it busy."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NoReturn, TypeVar

from torch import Tensor

from swarm_core.errors import UnavailableError
from swarm_core.generation.admission import Admission, Limits
from swarm_core.generation.drafting import Drafting
from swarm_core.generation.jobs import Job, Tenant
from swarm_core.generation.laps import Laps
from swarm_core.generation.planning import plan_lap, sharing_servers, streams_of
from swarm_core.generation.sampling import Sampler, Token
from swarm_core.models.ends import Ends
from swarm_core.routing.pace import Pace
from swarm_core.sessions.ring import Ring
from swarm_core.speculation.guesses import Guesses

TICK_S, LEAST_TICK_S = 0.1, 0.005
Result = TypeVar("Result")


class Engine:
    def __init__(
        self, name: str, ends: Ends, ring: Ring, thread: Executor, limits: Limits, drafting: Drafting | None = None
    ) -> None:
        self.ends, self._ring, self._thread = ends, ring, thread
        self.limits, self.deriving, self._drafting = limits, ring.deriving, drafting
        self.admission = Admission(name, ring, limits)
        self.laps = Laps(ends, ring, self.admission, self.compute)

    def missing_blocks(self, adapter: str = "") -> list[range]:
        return self._ring.missing_blocks(adapter)

    def context(self, adapter: str = "") -> int:
        """The longest sequence that the model allows and a route can hold."""
        return min(self.ends.context, self._ring.longest_sequence(adapter) or self.ends.context)

    def generate(self, prompt: Sequence[int], sampler: Sampler, tenant: Tenant, first: bool) -> AsyncGenerator[Token]:
        """Closing the generator cancels the work. Only the `first` job of a request is refused by a full queue."""
        guesses = Guesses(prompt, sampler.max_length, self._drafting is not None) if self.limits.speculation else None
        return self._results(Job(list(prompt), len(prompt) - 1, tenant, sampler, guesses), first)

    def rows(self, tokens: Sequence[int], start: int, tenant: Tenant) -> AsyncGenerator[Tensor]:
        """The last block's output for each position from `start`, some at a time."""
        return self._results(Job(list(tokens), start, tenant), first=False)

    async def compute(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """On the one thread that may use `ends`."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            if self._drafting:
                tasks.create_task(self._drafting.run(self._ring.changed.set))
            while True:
                self._ring.changed.clear()
                now = time.monotonic()
                self.admission.admit(now)
                tick = self._start_laps(tasks, now)
                self.admission.trim_pools(now)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(tick if self.admission.jobs else None):
                        await self._ring.changed.wait()

    def stop(self) -> None:
        """End every request with an error, and leave the servers."""
        self.admission.stop(UnavailableError("The gateway is stopping. Send the request again once it is back."))
        self._ring.roster.leave()

    async def _results(self, job: Job, first: bool) -> AsyncGenerator[Any]:
        if first:
            self.admission.check_ready(len(job.tokens), job.max_length, job.tenant.adapter)
        self.admission.add(job)
        try:
            while (item := await job.output.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                if job.sampler is None:
                    self._ring.changed.set()
                elif job.output.empty() and not job.over:
                    # The next lap is planned in this turn of the loop and sent in the next. Let it go first, so
                    # that the reader's work is done while the lap is on its way.
                    await asyncio.sleep(0)
                    await asyncio.sleep(0)
                yield item
        finally:
            self.admission.end(job)

    def _start_laps(self, tasks: asyncio.TaskGroup, now: float) -> float:
        """Returns how soon there may be more to send, if nothing else happens."""
        tick, decoding = TICK_S, dict[Job, tuple[Pace, float]]()
        for group in sharing_servers(self.admission.mended(now)):
            pace = self._ring.pace(next(iter(group.values())).route)
            shared = self._ring.is_shared({peer for session in group.values() for peer in session.peers})
            for _ in range(pace.depth - len({lap for job in group for lap in job.laps})):
                if not (steps := plan_lap(group, pace, shared, now)):
                    tick = min(tick, max(pace.busiest_s / 4, LEAST_TICK_S)) if pace.depth > 1 else tick
                    break
                self.laps.start(group, steps, tasks)
            streams = streams_of(group)
            decoding |= dict.fromkeys(streams, (pace, pace.guess_cost(len(streams))))
        if self._drafting:
            self._drafting.offer(decoding)
        return tick
