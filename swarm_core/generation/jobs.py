"""A request in the decoding loop, and how a lap is made of them. No I/O."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from swarm_core.generation.sampling import Sampler, Token
from swarm_core.protocol.messages import Step
from swarm_core.sessions.pool import Entry, Pool
from swarm_core.sessions.session import Session

# Prompt tokens in a lap. Streams wait for the whole lap, so it takes fewer while any is running.
PREFILL_ALONE, PREFILL_BESIDE_STREAMS, PREFILL_BESIDE_TYPING = 256, 64, 8
URGENT_S = 3  # An editor has given up by then.
AGING = 100  # Tokens by which a prompt counts as shorter, for each second without a turn.


class Tenant(NamedTuple):
    """Whose request it is, and so which sessions it may reuse."""

    pool: Pool
    owner: str = ""
    typing: bool = False


@dataclass(eq=False)
class Job:
    """With a sampler it gives tokens. Without, it gives the last block's output for each position from `first_row`."""

    tokens: list[int]
    first_row: int  # The first position whose output is still wanted. Caches can stand in for those before it.
    tenant: Tenant
    sampler: Sampler | None = None
    # Holds `max_length` tokens at most, so a slow reader never stalls the batch.
    output: asyncio.Queue[Token | Tensor | Exception | None] = field(default_factory=asyncio.Queue)
    arrived_at: float = field(default_factory=time.monotonic)
    leader: tuple[Entry, int] | None = None  # A running session, and how many tokens of it to wait for.
    cached: int | None = None  # Prompt tokens that it did not have to compute. None until it is admitted.
    advanced_at: float | None = None  # Or admitted. None until then.
    furthest: int = 0  # The most tokens that any of its sessions has confirmed.
    failures: int = 0  # Since it last advanced.
    evicted_by: set[str] = field(default_factory=set)  # Likewise.
    not_before: float = 0
    stranded_at: float | None = None  # Since when some of its blocks have had no server.
    in_flight: bool = False
    over: bool = False

    @property
    def max_length(self) -> int:
        return self.sampler.max_length if self.sampler else len(self.tokens)

    @property
    def is_unread(self) -> bool:
        """Rows are large, so no more are computed while some lie unread."""
        return self.sampler is None and self.output.qsize() > 1


def sharing_servers(running: Mapping[Job, Session]) -> list[dict[Job, Session]]:
    """Groups of jobs such that no server is in two. Each goes round as one batch, whatever the others do."""
    clusters: list[set[str]] = []
    for peers in {frozenset(session.peers) for session in running.values()}:
        touching = [cluster for cluster in clusters if cluster & peers]
        clusters = [*(cluster for cluster in clusters if not cluster & peers), set(peers).union(*touching)]
    return [{job: session for job, session in running.items() if session.peers <= cluster} for cluster in clusters]


def plan_lap(group: Mapping[Job, Session], other_streams: bool, now: float) -> dict[Job, Step]:
    """One token of every stream, then a bounded number of prompt or replayed tokens, shortest prompt first."""
    backlogs = {job: session.backlog(len(job.tokens)) for job, session in group.items() if not job.is_unread}
    steps = {job: group[job].step(len(job.tokens), 1, job.first_row) for job, size in backlogs.items() if size == 1}
    urgent = {job for job in backlogs if job.tenant.typing and now - job.arrived_at < URGENT_S}
    room = PREFILL_BESIDE_STREAMS if steps or other_streams else PREFILL_ALONE
    prompts = [job for job, size in backlogs.items() if size > 1]
    for job in sorted(prompts, key=lambda job: backlogs[job] - AGING * (now - (job.advanced_at or now))):
        # A long prompt would hold up an editor's few tokens for its whole share of the lap.
        gives_way = any(backlogs[other] <= PREFILL_BESIDE_STREAMS < backlogs[job] for other in urgent)
        if most := min(room, PREFILL_BESIDE_TYPING) if gives_way else room:
            steps[job] = group[job].step(len(job.tokens), most, job.first_row)
            room -= steps[job].size
    return steps
