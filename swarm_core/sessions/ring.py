"""The gateway's end of one model's ring: it sends steps to first hops, and hears from last ones."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from swarm_core.net.link import Link
from swarm_core.net.node import Node
from swarm_core.protocol.frames import ProtocolError, decode_rows
from swarm_core.protocol.messages import (
    Answers,
    Attach,
    Batch,
    Close,
    Failure,
    Load,
    Message,
    Open,
    Problem,
    Route,
    Step,
)
from swarm_core.routing.directory import Servers
from swarm_core.sessions.session import Session

log = logging.getLogger(__name__)

Outcome = Tensor | Failure  # A step's kept rows, or why there are none.
LAP_S = 600


class Ring:
    def __init__(self, node: Node, fingerprint: str, width: int) -> None:
        self._node, self._fingerprint, self._width = node, fingerprint, width
        self._records: Servers = {}
        self._links: dict[str, Link] = {}
        self._attached: set[str] = set()
        self._sessions: dict[bytes, Session] = {}
        self._in_flight: defaultdict[bytes, dict[Step, asyncio.Future[Outcome]]] = defaultdict(dict)

    @property
    def servers(self) -> Servers:
        """Those that answer. A dead server's record outlives it, but its link does not."""
        return {peer: self._records[peer] for peer in self._attached}

    def meet(self, directory: Servers) -> None:
        """Link to this model's servers. One that is linked stays, even if a lookup misses its record."""
        found = {peer: record for peer, record in directory.items() if record.fingerprint == self._fingerprint}
        self._records = {peer: self._records[peer] for peer in self._links} | found
        for peer in found.keys() - self._links.keys():
            self._links[peer] = self._node.dial(peer, self)
            self._links[peer].send(Attach())

    def leave(self) -> None:
        self._attached.clear()
        for link in self._links.values():
            link.close("the gateway is leaving")

    def open(self, route: Route) -> Session:
        session = Session(route)
        self._sessions[session.id] = session
        self._send(route[0].peer, Open(session.id, self._node.id, self._fingerprint, route))
        return session

    def close(self, session: Session) -> None:
        """Free the session on every hop, and drop its queued steps there."""
        if self._sessions.pop(session.id, None):
            for hop in session.route:
                self._send(hop.peer, Close(session.id))
            self._fail(Failure(session.id, Problem.EVICTED, self._node.id, "the session was closed"))

    async def lap(self, steps: Sequence[Step], hidden: Tensor) -> list[Outcome]:
        """Send steps round, those of one route in one frame. `hidden` holds their rows one after another."""
        loop = asyncio.get_running_loop()
        outcomes: list[asyncio.Future[Outcome]] = [loop.create_future() for _ in steps]
        batches: defaultdict[Route, dict[Step, Tensor]] = defaultdict(dict)
        for step, rows, outcome in zip(steps, hidden.split_with_sizes([s.size for s in steps]), outcomes, strict=True):
            self._in_flight[step.session][step] = outcome
            session = self._sessions.get(step.session)
            if session is None:
                self._fail(Failure(step.session, Problem.EVICTED, self._node.id, "the session was closed"))
            elif lost := next((hop.peer for hop in session.route if hop.peer not in self._attached), None):
                self._fail(Failure(step.session, Problem.FAULT, lost, "its link is down"))
            else:
                batches[session.route][step] = rows
        for route, batch in batches.items():
            self._send(route[0].peer, Batch(self._node.id, route, list(batch)), list(batch.values()))
        await asyncio.wait(outcomes, timeout=LAP_S)
        for step, outcome in zip(steps, outcomes, strict=True):
            if not outcome.done():
                first = self._sessions[step.session].route[0].peer
                self._fail(Failure(step.session, Problem.FAULT, first, f"its route gave no answer in {LAP_S} s"))
        return [outcome.result() for outcome in outcomes]

    def on_message(self, link: Link, message: Message, payload: bytearray) -> None:
        match message:
            case Answers(steps):
                for step, rows in zip(steps, decode_rows(payload, [s.keep for s in steps], self._width), strict=True):
                    if outcome := self._in_flight.get(step.session, {}).pop(step, None):
                        outcome.set_result(rows)
            case Failure():
                self._fail(message)
            case Load():
                self._attached.add(link.peer)
            case _:
                raise ProtocolError(f"a gateway takes no {type(message).__name__}")

    def on_close(self, link: Link) -> None:
        del self._links[link.peer]
        if link.peer in self._attached:
            self._attached.remove(link.peer)
            log.warning("Lost server %s: %s.", link.peer, link.closed_because)
        for session in self._sessions.values():
            if any(hop.peer == link.peer for hop in session.route):
                self._fail(Failure(session.id, Problem.FAULT, link.peer, str(link.closed_because)))

    def _send(self, peer: str, message: Message, rows: Sequence[Tensor] = ()) -> None:
        if link := self._links.get(peer):
            link.send(message, rows)

    def _fail(self, failure: Failure) -> None:
        for outcome in self._in_flight.pop(failure.session, {}).values():
            outcome.set_result(failure)
