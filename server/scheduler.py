"""A server's sessions, and which of their steps make the next pass. No I/O, and no look inside a tensor.

A session's steps run in order, one in a pass. A step first cuts the cache back to its start. A step that
can't run is refused, never skipped or kept waiting for memory.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from server.pages import PageTable
from swarm_core.protocol.messages import MAX_STEP_TOKENS, Problem, Route, Step

MAX_SESSIONS = 4096
MAX_QUEUED_STEPS, MAX_QUEUED_TOKENS = 256, 16384  # For a session, and for the server.
REMEMBERED_CLOSES = 16384


class RefusedError(Exception):
    def __init__(self, problem: Problem, detail: str) -> None:
        super().__init__(detail)
        self.problem = problem


@dataclass(eq=False)
class Session:
    id: bytes
    gateway: str
    route: Route  # From this hop on.
    length: int = 0
    pages: list[int] = field(default_factory=list)
    queue: deque["Work"] = field(default_factory=deque)


@dataclass(eq=False)
class Work:
    session: Session
    step: Step
    rows: Any


class Scheduler:
    def __init__(self, pages: PageTable) -> None:
        self.pages = pages
        self.sessions: dict[bytes, Session] = {}
        self._ready: dict[Session, None] = {}  # Those with queued steps, longest waiting first.
        self._queued_tokens = 0
        self._computing: set[Session] = set()
        self._closed: dict[bytes, None] = {}  # A Close comes directly, so it can overtake its Open.

    def open(self, session: Session) -> None:
        if session.id in self._closed:
            raise RefusedError(Problem.EVICTED, "the session was closed")
        if session.id in self.sessions:
            raise RefusedError(Problem.BAD_REQUEST, "the session is open already")
        if len(self.sessions) >= MAX_SESSIONS:
            raise RefusedError(Problem.FAULT, f"it has {MAX_SESSIONS} sessions already")
        self.sessions[session.id] = session

    def close(self, session_id: bytes) -> None:
        self._closed[session_id] = None
        if len(self._closed) > REMEMBERED_CLOSES:
            del self._closed[next(iter(self._closed))]
        if session := self.sessions.pop(session_id, None):
            while session.queue:
                self._dequeue(session)
            if session not in self._computing:
                self.pages.resize(session.pages, 0)

    def submit(self, work: Work) -> None:
        if len(work.session.queue) >= MAX_QUEUED_STEPS or self._queued_tokens + work.step.size > MAX_QUEUED_TOKENS:
            # Later steps must not run as if this one had, so the session can't go on.
            self.close(work.session.id)
            raise RefusedError(Problem.FAULT, "its queue is full")
        work.session.queue.append(work)
        self._queued_tokens += work.step.size
        self._ready[work.session] = None

    def start_pass(self, refuse: Callable[[Session, RefusedError], None]) -> list[Work]:
        """Steps for one range of blocks, with their pages: decode steps first, then prefill while there is room.

        The longest waiting step always goes, so none starves. Empty only if nothing is queued.
        """
        batch: list[Work] = []
        while self._ready and not batch:
            oldest, *others = self._ready
            room = MAX_STEP_TOKENS
            for session in [oldest, *sorted(others, key=lambda session: session.queue[0].step.size > 1)]:
                if session.route[0].blocks == oldest.route[0].blocks and session.queue[0].step.size <= room:
                    work = self._dequeue(session)
                    try:
                        self._place(work)
                    except RefusedError as refusal:
                        refuse(session, refusal)
                        continue
                    batch.append(work)
                    room -= work.step.size
        self._computing = {work.session for work in batch}
        return batch

    def end_pass(self) -> None:
        """Free the sessions that closed meanwhile. Until now the runner was writing to their pages."""
        for session in self._computing:
            if session.id not in self.sessions:
                self.pages.resize(session.pages, 0)
        self._computing = set()

    def _dequeue(self, session: Session) -> Work:
        work = session.queue.popleft()
        self._queued_tokens -= work.step.size
        del self._ready[session]
        if session.queue:
            self._ready[session] = None
        return work

    def _place(self, work: Work) -> None:
        session, step = work.session, work.step
        if step.start > session.length:
            raise RefusedError(Problem.EVICTED, f"a step starts at {step.start}, beyond the {session.length} cached")
        fits = self.pages.resize(session.pages, step.start + step.size)
        session.length = step.start + step.size if fits else step.start
        if not fits:
            self.pages.resize(session.pages, step.start)
            raise RefusedError(Problem.FULL, "its cache is full")
