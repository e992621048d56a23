"""The gateway's end of one model's ring: it opens and mends sessions, sends their steps, and hears the answers."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from swarm_core.blocks import gaps
from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.net.link import Link
from swarm_core.net.node import Node
from swarm_core.protocol.frames import ProtocolError, decode_rows
from swarm_core.protocol.messages import (
    Answers,
    Batch,
    CacheId,
    Close,
    Failure,
    Hop,
    Idle,
    LinkLost,
    Message,
    Problem,
    Route,
    Step,
)
from swarm_core.routing.roster import Roster
from swarm_core.routing.routes import UNMEASURED, Candidate, Need, choose_route, longest_sequence, request_seconds
from swarm_core.sessions.session import Session, pages_held

Outcome = Tensor | Failure  # A step's kept rows, or why there are none.
LAP_S = 600


class Start(NamedTuple):
    route: Route
    cached: int
    has_room: bool


class Ring:
    def __init__(self, node: Node, fingerprint: str, block_count: int, width: int) -> None:
        self.roster = Roster(node, fingerprint, self)
        self.changed = asyncio.Event()
        self._node, self._fingerprint, self._blocks, self._width = node, fingerprint, range(block_count), width
        self._sessions: dict[Session, int] = {}  # With the tokens that each needs room for.
        self._in_flight: dict[bytes, tuple[Step, asyncio.Future[Outcome]]] = {}

    @property
    def missing_blocks(self) -> list[range]:
        return gaps(len(self._blocks), (member.record.span for member in self.roster.available.values()))

    @property
    def longest_sequence(self) -> int:
        return longest_sequence(len(self._blocks), [member.record for member in self.roster.available.values()])

    def choose(self, tokens: int, max_tokens: int, warm: Mapping[Session, int]) -> Start | None:
        """The quickest way to start: afresh, or from one of these sessions, which hold so many of the tokens."""
        candidates, whole = self._candidates(), Need(tokens, max_tokens, self._width)
        route = choose_route(self._blocks, candidates, whole)
        if route is None:
            return None
        # Where spans overlap, change servers where the other sessions do, or their batch would split.
        peers, running = [hop.peer for hop in route], self._running
        alike = (other.route for other in running if [hop.peer for hop in other.route] == peers)
        ways = [(next((other for other in alike if all(map(self._is_served, other))), route), 0, whole)]
        for session, cached in warm.items():
            if all(map(self._is_served, session.route)):
                added = pages_held(running | {session.fork(cached): tokens}) - pages_held(running)
                ways.append((session.route, cached, whole._replace(tokens=min(tokens, added * PAGE_TOKENS))))
        route, cached, need = min(ways, key=lambda way: request_seconds(way[0], candidates, way[2], tokens - way[1]))
        return Start(route, cached, all(candidates[hop.peer].free_pages >= need.pages for hop in route))

    def open(self, route: Route) -> Session:
        return Session(self._node.id, route)

    def reserve(self, session: Session, tokens: int) -> None:
        """Count on the session's needing this much room. An idle one needs none, since servers may evict it."""
        self._sessions[session] = tokens

    def mend(self, session: Session, max_tokens: int) -> list[range]:
        """Move the session off servers that are lost, leaving or suspect. Returns the blocks left without one."""
        gone = {hop.peer for hop in session.route if not self._is_served(hop)}
        unwanted = gone | session.suspects | (session.peers - self.roster.available.keys())

        def find(lost: list[Hop], after: str | None, before: str | None) -> Route | None:
            former = self.roster.members.get(lost[0].peer)
            need = Need(self._sessions[session], max_tokens, self._width, former.record.precision if former else None)
            others = {peer: one for peer, one in self._candidates().items() if peer not in unwanted}
            return choose_route(range(lost[0].start, lost[-1].end), others, need, after, before)

        if unwanted:
            self._tell(session, session.reroute(unwanted, find), Close)
        return [hop.blocks for hop in session.route if not self._is_served(hop)]

    def rest(self, session: Session) -> None:
        """Let the servers evict the session, until its next step."""
        self._tell(session, session.route, Idle)

    def close(self, session: Session) -> None:
        """Free the session on every hop, and drop its queued step there."""
        del self._sessions[session]
        self._tell(session, session.route, Close)
        self._settle(session.id, Problem.EVICTED, self._node.id, "the session was closed")

    def is_shared(self, peers: set[str]) -> bool:
        """Whether other gateways have sessions on any of these servers."""
        return any(m.status and m.status.caches_of_others for p, m in self.roster.members.items() if p in peers)

    async def lap(self, steps: dict[Session, Step], hidden: Tensor) -> list[Outcome]:
        """Send steps round, one frame for each first hop. `hidden` holds their rows one after another."""
        outcomes: list[asyncio.Future[Outcome]] = []
        batches: defaultdict[str, dict[Step, Tensor]] = defaultdict(dict)
        answering = self.roster.answering
        for (session, step), rows in zip(
            steps.items(), hidden.split_with_sizes([s.rows for s in steps.values()]), strict=True
        ):
            outcomes.append(asyncio.get_running_loop().create_future())
            self._in_flight[session.id] = (step, outcomes[-1])
            if session not in self._sessions:
                self._settle(session.id, Problem.EVICTED, self._node.id, "the session was closed")
            elif lost := next((hop.peer for hop in step.route if hop.peer not in answering), None):
                self._settle(session.id, Problem.CUT, lost, "its link is down")
            else:
                self._sessions[session] = max(self._sessions[session], step.end)
                batches[step.route[0].peer][step] = rows
        for peer, batch in batches.items():
            ahead = {hop.peer for step in batch if step.opens for hop in step.route[1:]}
            contacts = {other: answering[other].record.contact for other in ahead}
            self.roster.send(peer, Batch(self._fingerprint, list(batch), contacts), list(batch.values()))
        await asyncio.wait(outcomes, timeout=LAP_S)
        for step, outcome in zip(steps.values(), outcomes, strict=True):
            if not outcome.done():
                self._settle(step.session, Problem.FAULT, step.route[0].peer, f"its route gave no answer in {LAP_S} s")
        return [outcome.result() for outcome in outcomes]

    def caches_on(self, peer: str) -> list[CacheId]:
        return [session.cache(hop) for session in self._sessions for hop in session.route if hop.peer == peer]

    def on_change(self) -> None:
        self.changed.set()

    def on_message(self, link: Link, message: Message, payload: bytearray) -> None:
        match message:
            case Answers(answers):
                for answer, rows in zip(
                    answers, decode_rows(payload, [a.keep for a in answers], self._width), strict=True
                ):
                    if step := self._awaited(answer.session, answer.serial):
                        if answer.keep != step.keep:
                            raise ProtocolError("it sent other rows than were asked for")
                        self._in_flight.pop(step.session)[1].set_result(rows)
            case Failure(session, serial, problem, peer, detail):
                if self._awaited(session, serial):
                    self._settle(session, problem, peer, detail)
            case LinkLost(sender, receiver, at_fault, detail):
                problem, peer = (Problem.FAULT, sender) if at_fault else (Problem.CUT, receiver)
                for step, _ in list(self._in_flight.values()):
                    if (sender, receiver) in pairwise(hop.peer for hop in step.route):
                        self._settle(step.session, problem, peer, detail)
            case _:
                raise ProtocolError(f"a gateway takes no {type(message).__name__}")

    def on_close(self, link: Link) -> None:
        problem = Problem.FAULT if link.broke_protocol else Problem.CUT
        for step, _ in list(self._in_flight.values()):
            if any(hop.peer == link.peer for hop in step.route):
                self._settle(step.session, problem, link.peer, str(link.closed_because))

    def _is_served(self, hop: Hop) -> bool:
        member = self.roster.members.get(hop.peer)
        return bool(member and member.status and member.record.start <= hop.start and hop.end <= member.record.end)

    @property
    def _running(self) -> dict[Session, int]:
        return {session: tokens for session, tokens in self._sessions.items() if tokens}

    def _candidates(self) -> dict[str, Candidate]:
        # Our own sessions are counted here, since a server's report of them is up to a second old.
        own: defaultdict[str, dict[Session, int]] = defaultdict(dict)
        for session, tokens in self._running.items():
            for peer in session.peers:
                own[peer][session] = tokens + PAGE_TOKENS  # With a page to grow into.
        now = time.monotonic()
        return {
            peer: Candidate(
                member.record,
                member.link.speed or UNMEASURED,
                status.neighbours,
                status.caches_of_others + len(own[peer]),
                member.record.cache_tokens // PAGE_TOKENS - status.pages_of_others - pages_held(own[peer]),
                self.roster.health.avoids(peer, now),
            )
            for peer, member in self.roster.available.items()
            if (status := member.status)
        }

    def _awaited(self, session: bytes, serial: int) -> Step | None:
        step = self._in_flight[session][0] if session in self._in_flight else None
        return step if step and step.serial == serial else None

    def _settle(self, session: bytes, problem: Problem, peer: str, detail: str) -> None:
        if session in self._in_flight:
            step, outcome = self._in_flight.pop(session)
            outcome.set_result(Failure(session, step.serial, problem, peer, detail))
            if problem in (Problem.FAULT, Problem.BAD_REQUEST):
                self.roster.health.failed(peer, time.monotonic())

    def _tell(self, session: Session, hops: Sequence[Hop], kind: type[Close | Idle]) -> None:
        for hop in hops:
            self.roster.send(hop.peer, kind(session.cache(hop)))
