"""Which jobs hold a session, and which wait. This is the only place where a request waits for memory."""

import random
import time
from dataclasses import dataclass

from swarm_core.blocks import format_blocks
from swarm_core.errors import OverloadedError, UnavailableError
from swarm_core.generation.jobs import Job
from swarm_core.generation.seating import Wait, seat
from swarm_core.sessions.pool import Entry, Pool, PoolLimits
from swarm_core.sessions.ring import Ring
from swarm_core.sessions.session import Session

MAX_RUNNING = 64
PAUSE_S = 600  # How long a request that gave up its cache may wait to go on.
TRIM_S = 0.5  # Between looks at pools that no request has left. Counting a full one would slow every lap.


@dataclass(frozen=True)
class Limits:
    max_queue: int = 256
    queue_timeout: float = 120
    recovery_timeout: float = 30
    speculation: bool = True


class Admission:
    def __init__(self, name: str, ring: Ring, limits: Limits) -> None:
        self._name, self._ring, self._limits = name, ring, limits
        self.waiting: list[Job] = []
        self.running: dict[Job, Entry] = {}  # Oldest first, as are the waiting.
        self._pools: set[Pool] = set()  # Those that hold a session.
        self._trim_at = 0.0
        self._stopped: Exception | None = None

    @property
    def jobs(self) -> list[Job]:
        return [*self.running, *self.waiting]

    def check_ready(self, tokens: int, max_length: int, adapter: str = "") -> None:
        if missing := self._ring.missing_blocks(adapter):
            raise self._no_server(missing, adapter)
        queued = [job for job in self.waiting if not job.leader]
        if len(self.waiting) >= self._limits.max_queue or not self._limits.queue_timeout:
            start = self._ring.choose(tokens, max_length, {}, adapter)
            crowded = len(self.jobs) >= MAX_RUNNING
            if queued or crowded or (start and not start.has_room):
                raise OverloadedError(f"{self._name} is busy, and no more requests may wait. Try again shortly.")

    def add(self, job: Job) -> None:
        if self._stopped:
            raise self._stopped
        self.waiting.append(job)
        self.admit(time.monotonic())
        self._ring.changed.set()

    def admit(self, now: float) -> None:
        """In order of arrival, but for those that wait to share another's prefill."""
        blocked = False
        for job in list(self.waiting):
            may_start = not blocked and len(self.running) < MAX_RUNNING and now >= job.not_before and not job.laps
            place = seat(job, self._ring) if may_start else Wait.FOR_ROOM
            if isinstance(place, Entry):
                self.waiting.remove(job)
                self.running[job] = place
                self._pools.add(job.tenant.pool)
                job.advanced_at, job.stranded_at = job.advanced_at or now, None
                if job.cached is None:
                    job.cached = place.session.confirmed
                    if job.guesses:
                        job.guesses.note_prompt(len(job.tokens) - job.cached)
            elif place == Wait.FOR_SERVER:
                self._strand(job, self._ring.missing_blocks(job.tenant.adapter), now)
            elif place == Wait.FOR_ROOM:
                blocked = True
                limit = PAUSE_S if job.advanced_at else self._limits.queue_timeout
                if now - (job.advanced_at or job.arrived_at) >= limit:
                    self.end(job, OverloadedError(f"{self._name} had no room for {limit:g} s. Try again later."))

    def mended(self, now: float) -> dict[Job, Session]:
        """The running jobs that have a server for every block."""
        whole = {}
        for job, entry in list(self.running.items()):
            job.is_held_up = bool(job.laps and (now < job.not_before or self._ring.unwanted(entry.session)))
            if not job.laps and now < job.not_before:
                continue
            if not job.laps and (missing := self._ring.mend(entry.session, job.max_length)):
                if job.stranded_at is None:
                    self._ring.rest(entry.session)
                self._strand(job, self._ring.missing_blocks(job.tenant.adapter) or missing, now)
            else:
                whole[job], job.stranded_at = entry.session, None
        return whole

    def pause_youngest(self, full: set[str]) -> None:
        """Nothing may hold pages while it waits, so one request gives up all of its own, on every hop."""
        if job := next((job for job, entry in reversed(self.running.items()) if entry.session.peers & full), None):
            self._close(job.tenant.pool, self.running.pop(job))
            # Two gateways that each gave way to the other must not come back together.
            job.not_before = time.monotonic() + random.uniform(0, 0.5)
            self.waiting = sorted(self.waiting + [job] * (not job.over), key=lambda job: job.arrived_at)

    def end(self, job: Job, error: Exception | None = None) -> None:
        """A step that is on its way is let finish, so that the pool knows what the session holds."""
        if job.over:
            return
        job.over = True
        job.output.put_nowait(error)
        if job in self.waiting:
            self.waiting.remove(job)
        elif job.laps:
            self.running[job].leaving = True
        else:
            self.retire(job)

    def retire(self, job: Job) -> None:
        """Leave an ended job's session to the pool. After a failure a step may still be about, so close it."""
        if entry := self.running.pop(job, None):
            entry.leaving = False
            if job.failures or not entry.session.held:
                self._close(job.tenant.pool, entry)
            else:
                entry.idle_since, entry.tokens = time.monotonic(), job.tokens[: entry.session.confirmed]
                self._ring.reserve(entry.session, 0)
                self._ring.rest(entry.session)
            self._trim_soon()

    def empty(self, pool: Pool) -> None:
        """Close its sessions, and those of its running jobs when they end."""
        pool.limits = PoolLimits(sessions=0)
        self._trim_soon()

    def trim_pools(self, now: float) -> None:
        if now < self._trim_at:
            return
        self._trim_at = now + TRIM_S
        for pool in self._pools:
            for entry in pool.surplus(now):
                self._close(pool, entry)
        self._pools = {pool for pool in self._pools if pool.entries}

    def stop(self, error: Exception) -> None:
        self._stopped = error
        for job in self.jobs:
            self.end(job, error)

    def _trim_soon(self) -> None:
        self._trim_at = 0
        self._ring.changed.set()

    def _close(self, pool: Pool, entry: Entry) -> None:
        pool.entries.remove(entry)
        self._ring.close(entry.session)

    def _strand(self, job: Job, missing: list[range], now: float) -> None:
        job.stranded_at = job.stranded_at or now
        if now - job.stranded_at >= self._limits.recovery_timeout:
            self.end(job, self._no_server(missing, job.tenant.adapter))

    def _no_server(self, missing: list[range], adapter: str) -> UnavailableError:
        if not missing:
            return UnavailableError(f"The servers left can't hold this request. Ask {self._name} for fewer tokens.")
        return UnavailableError(
            f"No server holds blocks {format_blocks(*missing)} of {self._name}{' with this adapter' * bool(adapter)}. "
            f"Start one: swarmgate serve {self._name} --join INVITE{' --adapter NAME=SOURCE' * bool(adapter)}"
        )
