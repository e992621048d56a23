"""The decoding loop. Requests that share servers go round the ring together, a lap at a time."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncGenerator, Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from swarm_core.blocks import format_blocks, gaps
from swarm_core.errors import SwarmgateError, first_line
from swarm_core.generation.jobs import Job, Token, plan_lap, sharing_servers
from swarm_core.generation.sampling import Sampler
from swarm_core.models.ends import Ends
from swarm_core.protocol.messages import Failure, Problem, Step
from swarm_core.routing.routes import longest_sequence
from swarm_core.sessions.ring import Ring
from swarm_core.sessions.session import Session

log = logging.getLogger(__name__)

MAX_RUNNING = 64
MAX_FAILURES = 8  # In a row, without a token's progress.
PAUSE_S = 600  # How long a request that gave up its cache may wait to go on.
TICK_S = 0.1


class UnavailableError(SwarmgateError):
    """The swarm can't serve the model now."""


class OverloadedError(SwarmgateError):
    """The swarm has no room for the request now."""


@dataclass(frozen=True)
class Limits:
    max_queue: int = 256
    queue_timeout: float = 120
    recovery_timeout: float = 30


class Engine:
    def __init__(self, name: str, ends: Ends, ring: Ring, thread: Executor, limits: Limits) -> None:
        self._name, self._ends, self._ring, self._thread, self._limits = name, ends, ring, thread, limits
        self._block_count: int = ends.model.config.num_hidden_layers
        self._waiting: list[Job] = []
        self._running: dict[Job, Session] = {}  # Oldest first, as are the waiting.

    @property
    def missing_blocks(self) -> list[range]:
        return gaps(self._block_count, (member.record.span for member in self._ring.roster.available.values()))

    @property
    def context(self) -> int:
        """The longest sequence that the model allows and a route can hold."""
        records = [member.record for member in self._ring.roster.available.values()]
        return min(self._ends.context, longest_sequence(self._block_count, records) or self._ends.context)

    @property
    def load(self) -> dict[str, int]:
        return {"running": len(self._running), "waiting": len(self._waiting)}

    def check_ready(self, prompt_tokens: int, max_tokens: int) -> None:
        if missing := self.missing_blocks:
            raise self._no_server(missing)
        if len(self._waiting) >= self._limits.max_queue or not self._limits.queue_timeout:
            _, has_room = self._ring.find_route(prompt_tokens, prompt_tokens + max_tokens)
            if self._waiting or len(self._running) >= MAX_RUNNING or not has_room:
                raise OverloadedError(f"{self._name} is busy, and no more requests may wait. Try again shortly.")

    async def generate(
        self, prompt: Sequence[int], max_tokens: int, sampler: Sampler, end_tokens: Collection[int]
    ) -> AsyncGenerator[Token]:
        """Closing the generator cancels the work, wherever it is."""
        if not max_tokens:
            return
        self.check_ready(len(prompt), max_tokens)
        job = Job(list(prompt), len(prompt) + max_tokens, sampler, end_tokens)
        self._waiting.append(job)
        self._admit(time.monotonic())
        self._ring.changed.set()
        try:
            finished = False
            while not finished:
                item = await job.output.get()
                if isinstance(item, Exception):
                    raise item
                finished = item.finish is not None
                yield item
        finally:
            self._remove(job)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as laps:
            while True:
                self._ring.changed.clear()
                now = time.monotonic()
                self._admit(now)
                for group in sharing_servers(self._mended(now)):
                    if not any(job.in_flight for job in group):
                        shared = self._ring.is_shared({peer for session in group.values() for peer in session.peers})
                        steps = plan_lap(group, shared)
                        for job in steps:
                            job.in_flight = True
                        laps.create_task(self._lap(group, steps))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(TICK_S if self._waiting or self._running else None):
                        await self._ring.changed.wait()

    def stop(self) -> None:
        """End every request with an error, and leave the servers."""
        for job in [*self._running, *self._waiting]:
            self._end(job, UnavailableError("The gateway is stopping. Send the request again once it is back."))
        self._ring.roster.leave()

    def _admit(self, now: float) -> None:
        """In order of arrival. This is the only place where a request waits for memory."""
        blocked = False
        for job in list(self._waiting):
            if not blocked and len(self._running) < MAX_RUNNING and now >= job.not_before:
                route, has_room = self._ring.find_route(len(job.tokens), job.max_length)
                if route is None:
                    self._strand(job, self.missing_blocks, now)
                    continue
                if has_room:
                    self._waiting.remove(job)
                    self._running[job] = self._ring.open(route, len(job.tokens))
                    job.advanced_at, job.stranded_at = job.advanced_at or now, None
                    continue
            blocked = True
            since, limit = (
                (job.advanced_at, PAUSE_S) if job.advanced_at else (job.arrived_at, self._limits.queue_timeout)
            )
            if now - since >= limit:
                self._end(job, OverloadedError(f"{self._name} had no room for {limit:g} s. Try again later."))

    def _mended(self, now: float) -> dict[Job, Session]:
        """The running jobs that have a server for every block."""
        whole = {}
        for job, session in list(self._running.items()):
            if not job.in_flight and now < job.not_before:
                continue
            if not job.in_flight and (missing := self._ring.mend(session, job.max_length)):
                if job.stranded_at is None:
                    self._ring.rest(session)
                self._strand(job, self.missing_blocks or missing, now)
            else:
                whole[job], job.stranded_at = session, None
        return whole

    def _strand(self, job: Job, missing: list[range], now: float) -> None:
        job.stranded_at = job.stranded_at or now
        if now - job.stranded_at >= self._limits.recovery_timeout:
            self._end(job, self._no_server(missing))

    async def _lap(self, sessions: dict[Job, Session], steps: dict[Job, Step]) -> None:
        loop = asyncio.get_running_loop()
        try:
            places = [(job, step.start + row) for job, step in steps.items() for row in range(step.rows)]
            tokens, positions = [job.tokens[at] for job, at in places], [at for _, at in places]
            hidden = await loop.run_in_executor(self._thread, self._ends.embed, tokens, positions)
            outcomes = await self._ring.lap({sessions[job]: step for job, step in steps.items()}, hidden)

            answered: dict[Job, Tensor] = {}
            full: set[str] = set()
            for (job, step), outcome in zip(steps.items(), outcomes, strict=True):
                if job not in self._running:
                    continue
                if not isinstance(outcome, Failure):
                    self._confirm(job, step)
                    answered |= {job: outcome} if step.keep else {}
                elif outcome.problem == Problem.FULL:
                    full.add(outcome.peer)
                else:
                    self._fail(job, outcome)
            if answered:
                picks = await loop.run_in_executor(self._thread, self._pick, answered)
                for job, pick in zip(answered, picks, strict=True):
                    self._deliver(job, pick)
            if full:
                self._pause_youngest(full)
        except Exception as error:
            log.exception("A lap failed")
            for job in steps:
                self._end(job, error)
        finally:
            for job in steps:
                job.in_flight = False
            self._ring.changed.set()

    def _confirm(self, job: Job, step: Step) -> None:
        self._running[job].confirm(step)
        if step.end > job.furthest:
            job.furthest, job.advanced_at, job.failures = step.end, time.monotonic(), 0

    def _fail(self, job: Job, failure: Failure) -> None:
        self._running[job].fail(failure)
        job.failures += 1
        # The first tries are at once. Later ones give a broken link some seconds to come back.
        job.not_before = time.monotonic() + (0 if job.failures <= 3 else 0.25 * 2 ** (job.failures - 4))
        if job.failures > MAX_FAILURES:
            self._end(job, UnavailableError(f"Server {failure.peer} keeps failing: {failure.detail}. See its log."))

    def _pause_youngest(self, full: set[str]) -> None:
        """Nothing may hold pages while it waits, so one request gives up all of its own, on every hop."""
        if job := next((job for job in reversed(self._running) if self._running[job].peers & full), None):
            self._remove(job)
            # Two gateways that each gave way to the other must not come back together.
            job.not_before = time.monotonic() + random.uniform(0, 0.5)
            self._waiting = sorted([job, *self._waiting], key=lambda job: job.arrived_at)

    def _pick(self, answered: dict[Job, Tensor]) -> list[int | Exception]:
        picks: list[int | Exception] = []
        for job, logits in zip(answered, self._ends.logits(torch.cat(list(answered.values()))), strict=True):
            try:
                with torch.inference_mode():
                    picks.append(job.sampler.pick(job.tokens, logits))
            except (ValueError, RuntimeError, IndexError) as error:  # This one's alone; the batch goes on.
                picks.append(UnavailableError(f"No token could be picked: {first_line(error)}."))
        return picks

    def _deliver(self, job: Job, pick: int | Exception) -> None:
        if isinstance(pick, Exception):
            self._end(job, pick)
            return
        job.tokens.append(pick)
        if pick in job.end_tokens:
            self._end(job, Token(pick, "end"))
        elif len(job.tokens) == job.max_length:
            self._end(job, Token(pick, "length"))
        else:
            job.output.put_nowait(Token(pick, None))

    def _end(self, job: Job, last: Token | Exception) -> None:
        self._remove(job)
        job.output.put_nowait(last)

    def _remove(self, job: Job) -> None:
        if session := self._running.pop(job, None):
            self._ring.close(session)
            self._ring.changed.set()
        with contextlib.suppress(ValueError):
            self._waiting.remove(job)

    def _no_server(self, missing: list[range]) -> UnavailableError:
        if not missing:
            return UnavailableError(f"The servers left can't hold this request. Ask {self._name} for fewer tokens.")
        return UnavailableError(
            f"No server holds blocks {format_blocks(*missing)} of {self._name}. "
            f"Start one: swarmgate serve {self._name} --join INVITE"
        )
