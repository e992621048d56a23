"""One sequence's caches along its route, and how to mend them. No I/O.

The rules:
- `confirmed` tokens have gone all the way round. Each leg holds the first `filled` of them.
- While every leg holds them all, a step goes through the whole route.
- Otherwise the first leg that lacks some is filled, along with the neighbours behind it that lack the same.
  Its input is replayed by the leg before it, which kept its outputs, or is embedded anew if there is none.
- One step is in flight at a time. If it fails, the next starts at the same place, which rolls back the hops
  that got ahead.
"""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import groupby, takewhile

from swarm_core.protocol.messages import CacheId, Failure, Hop, Problem, Route, Step

# Given lost hops and the peers before and after them (None is the gateway), other hops for the same blocks.
FindRoute = Callable[[list[Hop], str | None, str | None], Route | None]


@dataclass
class Leg:
    hop: Hop
    filled: int = 0


class Session:
    def __init__(self, gateway: str, route: Route) -> None:
        self.id = secrets.token_bytes(16)  # To know it is to be allowed to use it.
        self.confirmed = 0
        self.suspects: set[str] = set()  # Peers to leave, if there is another way.
        self._gateway = gateway
        self._serial = self._tags = 0
        self._cuts: set[str] = set()
        self._legs = self._new_legs(route)

    @property
    def route(self) -> Route:
        return tuple(leg.hop for leg in self._legs)

    @property
    def peers(self) -> set[str]:
        return {leg.hop.peer for leg in self._legs}

    def cache(self, hop: Hop) -> CacheId:
        return self.id, hop.tag

    def backlog(self, length: int) -> int:
        """How many tokens the next step could take, for a sequence of this length."""
        lacking = next((leg for leg in self._legs if leg.filled < self.confirmed), None)
        return self.confirmed - lacking.filled if lacking else length - self.confirmed

    def step(self, length: int, most: int) -> Step:
        """The next step. Only one that reaches the end of the sequence asks for a row back."""
        self._serial += 1
        size = min(most, self.backlog(length))
        first = next((index for index, leg in enumerate(self._legs) if leg.filled < self.confirmed), None)
        if first is None:
            keep = int(self.confirmed + size == length)
            return Step(self._gateway, self.id, self._serial, self.confirmed, size, keep, self.route)
        start = self._legs[first].filled
        count = len(list(takewhile(lambda leg: leg.filled == start, self._legs[first:])))
        route = self.route[max(0, first - 1) : first + count]
        return Step(self._gateway, self.id, self._serial, start, size, 0, route, replay=first > 0)

    def confirm(self, step: Step) -> None:
        for leg in self._legs:
            if leg.hop in step.route[step.replay :]:
                leg.filled = step.end
        self.confirmed = max(self.confirmed, step.end)
        self._cuts.clear()
        self.suspects -= {hop.peer for hop in step.route}

    def fail(self, failure: Failure) -> None:
        if failure.problem == Problem.CUT:
            # A link is dialled again and costs nothing, so the first cut is only tried again.
            self.suspects |= self._cuts & {failure.peer}
            self._cuts.add(failure.peer)
        elif failure.problem != Problem.FULL:
            for leg in self._legs:
                if leg.hop.peer == failure.peer:
                    leg.filled = 0
            if failure.problem != Problem.EVICTED:
                self.suspects.add(failure.peer)

    def reroute(self, unwanted: Collection[str], find: FindRoute) -> list[Hop]:
        """Replace the legs on these peers where `find` has a way. Returns the hops that were given up."""
        before = self.route
        runs = [list(run) for bad, run in groupby(self._legs, lambda leg: leg.hop.peer in unwanted) if bad]
        for run in runs:
            if not self._replace(run, find) and len(run) > 1:
                for leg in run:
                    self._replace([leg], find)
        self.suspects &= self.peers
        return [hop for hop in before if hop not in self.route]

    def _replace(self, run: list[Leg], find: FindRoute) -> bool:
        first = self._legs.index(run[0])
        end = first + len(run)
        peers = [None, *(leg.hop.peer for leg in self._legs), None]
        route = find([leg.hop for leg in run], peers[first], peers[end + 1])
        if route:
            self._legs[first:end] = self._new_legs(route)
        return route is not None

    def _new_legs(self, route: Route) -> list[Leg]:
        first, self._tags = self._tags, self._tags + len(route)
        return [Leg(Hop(hop.peer, hop.start, hop.end, tag)) for tag, hop in enumerate(route, first)]
