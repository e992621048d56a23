"""How a route's time divides between its machines and links, and so how much should be on it at once. No I/O."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from swarm_core.protocol.messages import Route
from swarm_core.routing.routes import Candidate, links_between

MOST_LAPS = 8
LOCAL_S = 0.002  # Of a link's delay, this much is work for the machines at its ends, and overlaps with nothing.
ROW_SHARE = 0.08  # What one more row adds to a pass, which mostly waits for the weights.


class Pace(NamedTuple):
    compute_s: float  # Of one row, on all hops.
    busiest_s: float  # Of that, on one machine.
    delay_s: float
    row_s: float  # To send one row over the thinnest link.
    machines: frozenset[str]

    @property
    def lap_s(self) -> float:
        return self.compute_s + self.delay_s

    @property
    def depth(self) -> int:
        """How many laps in flight keep the busiest machine busy."""
        return min(MOST_LAPS, int(self.lap_s / self.busiest_s + 0.25))

    def guess_cost(self, streams: int) -> float:
        """The time that one more row costs all the streams of its lap, as a share of the lap that it may save one."""
        together, row_s = -(-streams // self.depth), ROW_SHARE * self.compute_s + self.row_s
        return together * row_s / (self.lap_s + together * row_s)


def pace_of(route: Route, candidates: Mapping[str, Candidate], row_bytes: int) -> Pace:
    machines: defaultdict[str, float] = defaultdict(float)
    for hop in route:
        record = candidates[hop.peer].record if hop.peer in candidates else None
        machines[record.machine if record else ""] += len(hop.blocks) / ((record and record.speed) or 1)
    peers = [None, *(hop.peer for hop in route), None]
    links = [links_between(sender, receiver, candidates) for sender, receiver in pairwise(peers)]
    return Pace(
        compute_s=sum(machines.values()),
        busiest_s=max(machines.values()),
        delay_s=sum(max(0, link.delay_s - LOCAL_S) for way in links for link in way),
        row_s=max(row_bytes / link.bytes_per_s for way in links for link in way),
        machines=frozenset(machines),
    )
