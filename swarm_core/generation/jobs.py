"""A request in the decoding loop, and how a lap is made of them. No I/O."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from swarm_core.generation.sampling import Sampler
from swarm_core.protocol.messages import Step
from swarm_core.sessions.session import Session

# Prompt tokens in a lap. Streams wait for the whole lap, so it takes fewer while any is running.
PREFILL_ALONE, PREFILL_BESIDE_STREAMS = 256, 64


class Token(NamedTuple):
    id: int
    finish: Literal["end", "length"] | None


@dataclass(eq=False)
class Job:
    tokens: list[int]
    max_length: int
    sampler: Sampler
    end_tokens: Collection[int]
    # Holds `max_length` items at most, so a slow reader never stalls the batch.
    output: asyncio.Queue[Token | Exception] = field(default_factory=asyncio.Queue)
    arrived_at: float = field(default_factory=time.monotonic)
    advanced_at: float | None = None  # Or admitted. None until then.
    furthest: int = 0  # The most tokens that any of its sessions has confirmed.
    failures: int = 0  # Since it last advanced.
    not_before: float = 0
    stranded_at: float | None = None  # Since when some of its blocks have had no server.
    in_flight: bool = False


def sharing_servers(running: Mapping[Job, Session]) -> list[dict[Job, Session]]:
    """Groups of jobs such that no server is in two. Each goes round as one batch, whatever the others do."""
    clusters: list[set[str]] = []
    for peers in {frozenset(session.peers) for session in running.values()}:
        touching = [cluster for cluster in clusters if cluster & peers]
        clusters = [*(cluster for cluster in clusters if not cluster & peers), set(peers).union(*touching)]
    return [{job: session for job, session in running.items() if session.peers <= cluster} for cluster in clusters]


def plan_lap(group: Mapping[Job, Session], other_streams: bool) -> dict[Job, Step]:
    """One token of every stream, then a bounded number of prompt or replayed tokens, oldest request first."""
    backlogs = {job: session.backlog(len(job.tokens)) for job, session in group.items()}
    steps = {job: group[job].step(len(job.tokens), 1) for job, backlog in backlogs.items() if backlog == 1}
    room = PREFILL_BESIDE_STREAMS if steps or other_streams else PREFILL_ALONE
    for job, backlog in backlogs.items():
        if room and backlog > 1:
            steps[job] = group[job].step(len(job.tokens), room)
            room -= steps[job].size
    return steps
