"""What a runner is given, and what it does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from swarm_core.errors import SwarmgateError
from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.kernels.memory import Region
from swarm_core.kernels.team import Team


class Segment(NamedTuple):
    """One session's part of a pass. Whatever its pages held from `start` on is forgotten."""

    start: int
    size: int
    pages: Sequence[int]  # Position p is kept in pages[p // PAGE_TOKENS].

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype  # Of the arithmetic and the cache.
    team: Team
    cache_bytes: int


class PageStore:
    """The cache's tensor, [pages, elements]. On a CPU a page takes memory only while it is in use."""

    def __init__(self, page_elements: int, hardware: Hardware) -> None:
        self.page_bytes = page_elements * hardware.dtype.itemsize
        self.count = hardware.cache_bytes // self.page_bytes
        if not self.count:
            raise SwarmgateError(
                f"A cache page of {PAGE_TOKENS} tokens takes {self.page_bytes:,} bytes here. Raise --cache-size."
            )
        try:
            self._region = Region(self.count * self.page_bytes) if hardware.device.type == "cpu" else None
            if self._region:
                self.tensor = torch.frombuffer(self._region.buffer, dtype=hardware.dtype).view(self.count, -1)
            else:
                self.tensor = torch.empty(self.count, page_elements, dtype=hardware.dtype, device=hardware.device)
        except (OSError, OverflowError, RuntimeError) as error:
            raise SwarmgateError(f"There is no room for {hardware.cache_bytes:,} bytes. Lower --cache-size.") from error

    def release(self, pages: Iterable[int]) -> None:
        if self._region:
            for page in pages:
                self._region.give_back(page * self.page_bytes, self.page_bytes)


class Runner(Protocol):
    """For one thread at a time."""

    span: range
    store: PageStore

    def run(self, hidden: Tensor, segments: Sequence[Segment], blocks: range) -> Tensor:
        """Take `hidden`, float32 [tokens, width] on the CPU, through `blocks`, any part of the span.

        The segments' rows lie one after another, in the input and the output. No session appears twice.
        """
