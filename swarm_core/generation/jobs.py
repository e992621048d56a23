"""A request in the decoding loop."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from swarm_core.generation.sampling import Sampler, Token
from swarm_core.sessions.pool import Entry, Pool
from swarm_core.speculation.guesses import Guesses


class Tenant(NamedTuple):
    """Whose request it is, and so which sessions it may reuse."""

    pool: Pool
    owner: str = ""
    typing: bool = False
    adapter: str = ""  # A fingerprint.


@dataclass(eq=False)
class Job:
    """With a sampler it gives tokens. Without, it gives the last block's output for each position from `first_row`."""

    tokens: list[int]
    first_row: int  # The first position whose output is still wanted. Caches can stand in for those before it.
    tenant: Tenant
    sampler: Sampler | None = None
    guesses: Guesses | None = None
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
    laps: list[asyncio.Task[None]] = field(default_factory=list)  # Those with a step of it that still counts.
    sent_at: float = 0
    is_held_up: bool = False  # It has to back off or change servers, once its steps under way have ended.
    over: bool = False

    def sequence(self, start: int = 0) -> list[int]:
        """Its tokens and then its guesses, from a position on."""
        guessed = self.guesses.tokens if self.guesses else []
        return self.tokens[start:] + guessed[max(0, start - len(self.tokens)) :]

    @property
    def max_length(self) -> int:
        return self.sampler.max_length if self.sampler else len(self.tokens)

    @property
    def is_unread(self) -> bool:
        """Rows are large, so no more are computed while some lie unread."""
        return self.sampler is None and self.output.qsize() > 1
