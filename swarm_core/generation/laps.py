"""One lap's way: embed its tokens, send them round, and hand each job what came back."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swarm_core.errors import SwarmgateError, UnavailableError
from swarm_core.generation.admission import Admission
from swarm_core.generation.jobs import Job
from swarm_core.generation.sampling import Token
from swarm_core.models.ends import Ends
from swarm_core.protocol.messages import Failure, Problem, Step
from swarm_core.sessions.ring import Ring
from swarm_core.sessions.session import Session

log = logging.getLogger(__name__)

MAX_FAILURES = 8  # In a row, without a token's progress.


@dataclass(eq=False)
class Part:
    """One job's part of a lap."""

    job: Job
    session: Session
    step: Step
    tokens: list[int]  # Those that the step takes in, guesses included.


class Laps:
    def __init__(self, ends: Ends, ring: Ring, admission: Admission, compute: Callable[..., Awaitable[Any]]) -> None:
        self.counts = Counter(rows=0, guessed=0, accepted=0)
        self._ends, self._ring, self._admission, self._compute = ends, ring, admission, compute

    def start(self, sessions: dict[Job, Session], steps: dict[Job, Step], tasks: asyncio.TaskGroup) -> None:
        parts = [Part(job, sessions[job], step, job.sequence(step.start)[: step.rows]) for job, step in steps.items()]
        lap = tasks.create_task(self._run(parts, {job.laps[-1] for job in steps if job.laps}))
        for job, step in steps.items():
            job.laps.append(lap)
            job.sent_at = time.monotonic()
            self.counts.update(rows=step.size, guessed=min(step.size, max(0, step.end - len(job.tokens))))

    async def _run(self, parts: list[Part], earlier: set[asyncio.Task[None]]) -> None:
        try:
            tokens = [token for part in parts for token in part.tokens]
            positions = [part.step.start + row for part in parts for row in range(part.step.rows)]
            # Quicker than a change of threads, and it need not wait for another lap's head.
            if self._ends.is_plain and min(tokens, default=0) >= 0:
                hidden = self._ends.embed(tokens, positions)
            else:
                hidden = await self._compute(self._ends.embed, tokens, positions)
            outcomes = await self._ring.lap({part.session: part.step for part in parts}, hidden)
            if earlier:  # A step counts only if the one before it did.
                await asyncio.wait(earlier)
            await self._take(dict(zip(parts, outcomes, strict=True)))
        except Exception as error:
            log.exception("A lap failed")
            for part in parts:
                part.job.failures += 1
                self._ring.abandon(part.session)
                self._admission.end(part.job, error)
        finally:
            for job in (part.job for part in parts):
                job.laps = [lap for lap in job.laps if lap is not asyncio.current_task()]
                if job.over and not job.laps:
                    self._admission.retire(job)
            self._ring.changed.set()

    async def _take(self, outcomes: dict[Part, Tensor | Failure]) -> None:
        to_sample: dict[Part, Tensor] = {}
        full: set[str] = set()
        for part, outcome in outcomes.items():
            job = part.job
            if not part.session.awaits(part.step):
                continue
            if isinstance(outcome, Failure):
                self._abandon(part)
                if outcome.problem == Problem.FULL:
                    full.add(outcome.peer)
                else:
                    self._fail(part, outcome)
            elif job.sampler and part.step.keep and not job.over:
                to_sample[part] = outcome
            else:
                self._confirm(part, min(part.step.end, len(job.tokens)))
                if part.step.keep and not job.over:
                    self._deliver_rows(job, outcome)
        if to_sample:
            for part, picks in zip(to_sample, await self._compute(self._pick, to_sample), strict=True):
                self._deliver(part, picks)
        if full:
            self._admission.pause_youngest(full)

    def _pick(self, rows: dict[Part, Tensor]) -> list[list[Token | Exception]]:
        """A guess is right only if sampling gives that token. A row is sampled only if all before it were right."""
        picked = []
        given = list(rows.values())
        if len(given) == 1:
            logits = [self._ends.logits(given[0])]
        else:
            logits = list(self._ends.logits(torch.cat(given)).split_with_sizes([len(one) for one in given]))
        for part, own in zip(rows, logits, strict=True):
            sampler, tokens, picks = part.job.sampler, part.job.tokens, list[Token | Exception]()
            assert sampler is not None
            guessed = part.tokens[len(part.tokens) - part.step.keep + 1 :]
            try:
                for row in range(part.step.keep):
                    picks.append(token := sampler.pick(tokens + guessed[:row] if row else tokens, own[row]))
                    if token.finish or guessed[row : row + 1] != [token.id]:
                        break
            except SwarmgateError as error:  # This one's alone; the batch goes on.
                picks.append(error)
            picked.append(picks)
        return picked

    def _deliver(self, part: Part, picks: list[Token | Exception]) -> None:
        job, on_course = part.job, True
        length = len(job.tokens) + len(picks) - 1  # The last pick has not been taken in, or not by this step.
        for pick in picks:
            if isinstance(pick, Exception):
                self._admission.end(job, pick)
                break
            on_course = job.guesses is not None and job.guesses.check(pick.id)
            self.counts["accepted"] += on_course and len(job.tokens) < part.session.sent
            job.tokens.append(pick.id)
            job.first_row += 1
            job.output.put_nowait(pick._replace(cached=job.cached or 0))
            if pick.finish:
                self._admission.end(job)
        if part.session.awaits(part.step):  # Unless the job was paused meanwhile.
            self._confirm(part, length)
            if job.over or not on_course:
                self._abandon(part)

    def _deliver_rows(self, job: Job, rows: Tensor) -> None:
        job.first_row += len(rows)
        job.output.put_nowait(rows)
        if job.first_row == len(job.tokens):
            self._admission.end(job)

    def _confirm(self, part: Part, length: int) -> None:
        job = part.job
        part.session.confirm(part.step, length)
        if length < part.step.end:
            self._abandon(part)
        if length > job.furthest:
            job.furthest, job.advanced_at, job.failures = length, time.monotonic(), 0
            job.evicted_by.clear()

    def _abandon(self, part: Part) -> None:
        """Wait for none of the job's later steps. Its next one goes back over them."""
        self._ring.abandon(part.session)
        part.job.laps = [lap for lap in part.job.laps if lap is asyncio.current_task()]

    def _fail(self, part: Part, failure: Failure) -> None:
        job = part.job
        part.session.fail(failure)
        if not job.furthest:
            job.cached = min(job.cached or 0, part.session.held)
        if failure.problem == Problem.EVICTED and failure.peer not in job.evicted_by:
            job.evicted_by.add(failure.peer)  # As each hop of a pooled session may have.
            return
        job.failures += 1
        # The first tries are at once. Later ones give a broken link some seconds to come back.
        job.not_before = time.monotonic() + (0 if job.failures <= 3 else 0.25 * 2 ** (job.failures - 4))
        if job.failures > MAX_FAILURES:
            message = f"Server {failure.peer} keeps failing: {failure.detail}. See its log."
            self._admission.end(job, UnavailableError(message))
