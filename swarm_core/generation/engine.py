"""The decoding loop. Requests that share servers go round the ring together, a lap at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from swarm_core.errors import SwarmgateError, UnavailableError
from swarm_core.generation.admission import Admission, Limits
from swarm_core.generation.jobs import Job, Tenant, plan_lap, sharing_servers
from swarm_core.generation.sampling import Sampler, Token
from swarm_core.models.ends import Ends
from swarm_core.protocol.messages import Failure, Problem, Step
from swarm_core.sessions.pool import Pool, PoolLimits
from swarm_core.sessions.ring import Ring
from swarm_core.sessions.session import Session

log = logging.getLogger(__name__)

MAX_FAILURES = 8  # In a row, without a token's progress.
TICK_S = 0.1
Result = TypeVar("Result")


class Engine:
    def __init__(self, name: str, ends: Ends, ring: Ring, thread: Executor, limits: Limits) -> None:
        self.ends, self._ring, self._thread = ends, ring, thread
        self.admission = Admission(name, ring, limits)

    @property
    def missing_blocks(self) -> list[range]:
        return self._ring.missing_blocks

    @property
    def context(self) -> int:
        """The longest sequence that the model allows and a route can hold."""
        return min(self.ends.context, self._ring.longest_sequence or self.ends.context)

    def generate(self, prompt: Sequence[int], sampler: Sampler, tenant: Tenant, first: bool) -> AsyncGenerator[Token]:
        """Closing the generator cancels the work. Only the `first` job of a request is refused by a full queue."""
        return self._results(Job(list(prompt), len(prompt) - 1, tenant, sampler), first)

    def rows(self, tokens: Sequence[int], start: int, tenant: Tenant, first: bool) -> AsyncGenerator[Tensor]:
        """The last block's output for each position from `start`, some at a time."""
        return self._results(Job(list(tokens), start, tenant), first)

    async def compute(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """On the one thread that may use `ends`."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def empty(self, pool: Pool) -> None:
        """Close its sessions, and those of its running jobs when they end."""
        pool.limits = PoolLimits(sessions=0)
        self._ring.changed.set()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as laps:
            while True:
                self._ring.changed.clear()
                now = time.monotonic()
                self.admission.admit(now)
                for group in sharing_servers(self.admission.mended(now)):
                    if not any(job.in_flight for job in group):
                        shared = self._ring.is_shared({peer for session in group.values() for peer in session.peers})
                        steps = plan_lap(group, shared, now)
                        for job in steps:
                            job.in_flight = True
                        if steps:
                            laps.create_task(self._lap(group, steps))
                self.admission.trim_pools(now)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(TICK_S if self.admission.jobs else None):
                        await self._ring.changed.wait()

    def stop(self) -> None:
        """End every request with an error, and leave the servers."""
        self.admission.stop(UnavailableError("The gateway is stopping. Send the request again once it is back."))
        self._ring.roster.leave()

    async def _results(self, job: Job, first: bool) -> AsyncGenerator[Any]:
        if first:
            self.admission.check_ready(len(job.tokens), job.max_length)
        self.admission.add(job)
        try:
            while (item := await job.output.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                if job.sampler is None:
                    self._ring.changed.set()
                yield item
        finally:
            self.admission.end(job)

    async def _lap(self, sessions: dict[Job, Session], steps: dict[Job, Step]) -> None:
        try:
            places = [(job, step.start + row) for job, step in steps.items() for row in range(step.rows)]
            tokens, positions = [job.tokens[at] for job, at in places], [at for _, at in places]
            hidden = await self.compute(self.ends.embed, tokens, positions)
            outcomes = await self._ring.lap({sessions[job]: step for job, step in steps.items()}, hidden)

            to_sample: dict[Job, Tensor] = {}
            full: set[str] = set()
            for (job, step), outcome in zip(steps.items(), outcomes, strict=True):
                if job not in self.admission.running:
                    continue
                if not isinstance(outcome, Failure):
                    self._confirm(job, sessions[job], step)
                    if step.keep and not job.over and job.sampler:
                        to_sample[job] = outcome
                    elif step.keep and not job.over:
                        self._deliver_rows(job, outcome)
                elif outcome.problem == Problem.FULL:
                    full.add(outcome.peer)
                else:
                    self._fail(job, sessions[job], outcome)
            if to_sample:
                for job, pick in zip(to_sample, await self.compute(self._pick, to_sample), strict=True):
                    self._deliver(job, pick)
            if full:
                self.admission.pause_youngest(full)
        except Exception as error:
            log.exception("A lap failed")
            for job in steps:
                job.failures += 1
                self.admission.end(job, error)
        finally:
            for job in steps:
                job.in_flight = False
                if job.over:
                    self.admission.retire(job)
            self._ring.changed.set()

    def _confirm(self, job: Job, session: Session, step: Step) -> None:
        session.confirm(step)
        if step.end > job.furthest:
            job.furthest, job.advanced_at, job.failures = step.end, time.monotonic(), 0
            job.evicted_by.clear()

    def _fail(self, job: Job, session: Session, failure: Failure) -> None:
        session.fail(failure)
        if not job.furthest:
            job.cached = min(job.cached or 0, session.held)
        if failure.problem == Problem.EVICTED and failure.peer not in job.evicted_by:
            job.evicted_by.add(failure.peer)  # As each hop of a pooled session may have.
            return
        job.failures += 1
        # The first tries are at once. Later ones give a broken link some seconds to come back.
        job.not_before = time.monotonic() + (0 if job.failures <= 3 else 0.25 * 2 ** (job.failures - 4))
        if job.failures > MAX_FAILURES:
            message = f"Server {failure.peer} keeps failing: {failure.detail}. See its log."
            self.admission.end(job, UnavailableError(message))

    def _pick(self, rows: dict[Job, Tensor]) -> list[Token | Exception]:
        picks: list[Token | Exception] = []
        for job, logits in zip(rows, self.ends.logits(torch.cat(list(rows.values()))), strict=True):
            assert job.sampler is not None
            try:
                picks.append(job.sampler.pick(job.tokens, logits))
            except SwarmgateError as error:  # This one's alone; the batch goes on.
                picks.append(error)
        return picks

    def _deliver(self, job: Job, pick: Token | Exception) -> None:
        if isinstance(pick, Exception):
            self.admission.end(job, pick)
            return
        job.tokens.append(pick.id)
        job.first_row += 1
        job.output.put_nowait(pick._replace(cached=job.cached or 0))
        if pick.finish:
            self.admission.end(job)

    def _deliver_rows(self, job: Job, rows: Tensor) -> None:
        job.first_row += len(rows)
        job.output.put_nowait(rows)
        if job.first_row == len(job.tokens):
            self.admission.end(job)
