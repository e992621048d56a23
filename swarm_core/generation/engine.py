"""The decoding loop. All of a model's requests go round the ring together, a lap at a time."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

from swarm_core.blocks import format_blocks, gaps
from swarm_core.errors import SwarmgateError, first_line
from swarm_core.generation.sampling import Sampler
from swarm_core.models.ends import Ends
from swarm_core.protocol.messages import Failure, Problem, Step
from swarm_core.routing.routes import choose_route, longest_sequence
from swarm_core.sessions.ring import Ring
from swarm_core.sessions.session import Session

log = logging.getLogger(__name__)

MAX_RUNNING, MAX_WAITING = 64, 256
# Prompt tokens in a lap. Streams wait for the whole lap, so it takes fewer while any is running.
PREFILL_ALONE, PREFILL_BESIDE_STREAMS = 256, 64
MAX_RESTARTS = 3
WAIT_S, RETRY_FULL_S = 600, 0.5


class UnavailableError(SwarmgateError):
    """The swarm can't serve the model now."""


class OverloadedError(SwarmgateError):
    """Too many requests are waiting."""


class Token(NamedTuple):
    id: int
    finish: Literal["end", "length"] | None


@dataclass(eq=False)
class _Job:
    tokens: list[int]
    max_length: int
    sampler: Sampler
    end_tokens: Collection[int]
    # Holds `max_length` items at most, so a slow reader never stalls the batch.
    output: asyncio.Queue[Token | Exception] = field(default_factory=asyncio.Queue)
    furthest: int = 0  # The most tokens that any of its sessions has confirmed.
    advanced_at: float = field(default_factory=time.monotonic)
    failures: list[Failure] = field(default_factory=list)


class Engine:
    def __init__(self, name: str, ends: Ends, ring: Ring, thread: Executor) -> None:
        self._name, self._ends, self._ring, self._thread = name, ends, ring, thread
        self._block_count: int = ends.model.config.num_hidden_layers
        self._waiting: deque[_Job] = deque()
        self._running: dict[_Job, Session] = {}  # Oldest first.
        self._short_of_cache = False
        self._arrival = asyncio.Event()

    @property
    def missing_blocks(self) -> list[range]:
        return gaps(self._block_count, (record.span for record in self._ring.servers.values()))

    @property
    def context(self) -> int:
        """The longest sequence that the model allows and a route can hold."""
        return min(self._ends.context, longest_sequence(self._block_count, self._ring.servers) or self._ends.context)

    def check_ready(self) -> None:
        if self.missing_blocks:
            raise self._no_route()
        if len(self._waiting) >= MAX_WAITING:
            raise OverloadedError(f"{MAX_WAITING} requests are already waiting for {self._name}. Try again shortly.")

    async def generate(
        self, prompt: Sequence[int], max_tokens: int, sampler: Sampler, end_tokens: Collection[int]
    ) -> AsyncGenerator[Token]:
        """Closing the generator cancels the work, wherever it is."""
        if not max_tokens:
            return
        self.check_ready()
        job = _Job(list(prompt), len(prompt) + max_tokens, sampler, end_tokens)
        self._waiting.append(job)
        self._arrival.set()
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
        while True:
            self._arrival.clear()
            if steps := self._plan():
                try:
                    await self._lap(steps)
                except Exception as error:
                    log.exception("A lap failed")
                    for job in steps:
                        self._end(job, error)
            elif self._waiting:  # Other gateways' sessions fill the cache.
                await asyncio.sleep(RETRY_FULL_S)
                self._short_of_cache = False
            else:
                self._short_of_cache = False
                await self._arrival.wait()

    def stop(self) -> None:
        """End every request with an error, and leave the servers."""
        for job in [*self._running, *self._waiting]:
            self._end(job, UnavailableError("The gateway is stopping. Send the request again once it is back."))
        self._ring.leave()

    def _plan(self) -> dict[_Job, Step]:
        """One token of every stream, then a bounded number of prompt tokens, oldest request first."""
        for job in [job for job in self._waiting if time.monotonic() - job.advanced_at > WAIT_S]:
            self._end(job, OverloadedError(f"The swarm had no room for this request in {WAIT_S} s. Try again later."))
        left = {job: len(job.tokens) - session.confirmed for job, session in self._running.items()}
        steps = {job: self._running[job].step(1, keep=1) for job in left if left[job] == 1}
        room = PREFILL_BESIDE_STREAMS if steps else PREFILL_ALONE
        prefilling = deque(job for job in left if left[job] > 1)
        while room and (next_job := prefilling.popleft() if prefilling else self._admit()):
            session = self._running[next_job]
            unsent = len(next_job.tokens) - session.confirmed
            steps[next_job] = session.step(min(unsent, room), keep=int(unsent <= room))
            room -= steps[next_job].size
        return steps

    def _admit(self) -> _Job | None:
        while self._waiting and len(self._running) < MAX_RUNNING and not self._short_of_cache:
            job = self._waiting.popleft()
            avoid = [failure.peer for failure in job.failures]
            if route := choose_route(self._block_count, self._ring.servers, avoid, job.max_length):
                self._running[job] = self._ring.open(route)
                return job
            self._end(job, self._no_route())
        return None

    async def _lap(self, steps: dict[_Job, Step]) -> None:
        loop = asyncio.get_running_loop()
        tokens = [token for job, step in steps.items() for token in job.tokens[step.start : step.start + step.size]]
        positions = [position for step in steps.values() for position in range(step.start, step.start + step.size)]
        hidden = await loop.run_in_executor(self._thread, self._ends.embed, tokens, positions)
        outcomes = await self._ring.lap(list(steps.values()), hidden)

        answered: dict[_Job, Tensor] = {}
        full = False
        for (job, step), outcome in zip(steps.items(), outcomes, strict=True):
            if job not in self._running:
                continue
            if not isinstance(outcome, Failure):
                self._running[job].confirm(step)
                if step.start + step.size > job.furthest:
                    job.furthest, job.advanced_at = step.start + step.size, time.monotonic()
                if step.keep:
                    answered[job] = outcome
            elif outcome.problem == Problem.FULL:
                full = True
            else:
                self._restart(job, outcome)
        if answered:
            picks = await loop.run_in_executor(self._thread, self._pick, answered)
            for job, pick in zip(answered, picks, strict=True):
                self._deliver(job, pick)
        if full and self._running:
            # Nothing may hold pages while it waits, so the youngest gives up all of its own.
            self._requeue(next(reversed(self._running)))
            self._short_of_cache = True

    def _pick(self, answered: dict[_Job, Tensor]) -> list[int | Exception]:
        picks: list[int | Exception] = []
        for job, logits in zip(answered, self._ends.logits(torch.cat(list(answered.values()))), strict=True):
            try:
                with torch.inference_mode():
                    picks.append(job.sampler.pick(job.tokens, logits))
            except (ValueError, RuntimeError, IndexError) as error:  # This one's alone; the batch goes on.
                picks.append(UnavailableError(f"No token could be picked: {first_line(error)}."))
        return picks

    def _deliver(self, job: _Job, pick: int | Exception) -> None:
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

    def _restart(self, job: _Job, failure: Failure) -> None:
        """Compute the job's tokens again in a new session, away from the failed server if there is a way."""
        job.failures.append(failure)
        if len(job.failures) > MAX_RESTARTS:
            self._end(job, UnavailableError(f"Server {failure.peer} failed: {failure.detail}. See its log."))
        else:
            self._requeue(job)

    def _requeue(self, job: _Job) -> None:
        self._remove(job)
        self._waiting.appendleft(job)

    def _end(self, job: _Job, last: Token | Exception) -> None:
        self._remove(job)
        job.output.put_nowait(last)

    def _remove(self, job: _Job) -> None:
        if session := self._running.pop(job, None):
            self._ring.close(session)
            self._short_of_cache = False
        with contextlib.suppress(ValueError):
            self._waiting.remove(job)

    def _no_route(self) -> UnavailableError:
        if not (missing := self.missing_blocks):
            return UnavailableError(f"The servers left can't hold this request. Ask {self._name} for fewer tokens.")
        return UnavailableError(
            f"No server holds blocks {format_blocks(*missing)} of {self._name}. "
            f"Start one: swarmgate serve {self._name} --join INVITE --blocks {format_blocks(missing[0])}"
        )
