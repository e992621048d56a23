"""CUDA graphs for short passes, in which launching a kernel takes Python longer than the GPU takes to run it.

A pass is recorded in pieces that end at each attention. Attention itself runs as usual between them, so one
recording serves any sessions at any positions, and its launches are hidden behind the piece before.
"""

import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from swarm_core.errors import first_line
from swarm_core.runners.paged_attention import Attention, Options, attend_to_nothing

log = logging.getLogger(__name__)

ROWS = (1, 2, 4, 8, 16, 32, 48, 64)  # A pass is padded to the next of these. Longer ones are not recorded.
MOST_RECORDINGS = 4 * len(ROWS)  # Each range of blocks needs its own.
Forward = Callable[[Tensor, Tensor, range, Attention], Tensor]  # From hidden states and positions, on the device.


class Graphs:
    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._stream = forward, torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()  # Shared, since one recording ends before the next starts.
        self.recordings: dict[tuple[int, range], _Recording] = {}
        self._room = MOST_RECORDINGS

    def __call__(self, hidden: Tensor, positions: Tensor, blocks: range, attention: Attention) -> Tensor:
        """The same as `forward`. The result lasts until the next call."""
        rows = next((rows for rows in ROWS if rows >= len(hidden)), None)
        with torch.inference_mode(), torch.cuda.device(self._stream.device):
            if rows and (rows, blocks) not in self.recordings and len(self.recordings) < self._room:
                self._record(hidden.new_ones(rows, hidden.shape[1]), positions.new_zeros(rows), blocks)
            if rows and (recording := self.recordings.get((rows, blocks))):
                return recording.replay(hidden, positions, attention)
            return self._forward(hidden, positions, blocks, attention)

    def _record(self, hidden: Tensor, positions: Tensor, blocks: range) -> None:
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                self._rehearse(hidden, positions, blocks)
                self.recordings[len(hidden), blocks] = _Recording(self._forward, hidden, positions, blocks, self._pool)
        except RuntimeError as error:
            self._room = 0
            log.info("This model decodes without CUDA graphs: %s", first_line(error))
        torch.cuda.synchronize()

    def _rehearse(self, hidden: Tensor, positions: Tensor, blocks: range) -> None:
        """Lets libraries set themselves up, and fails if the model's code looks at a value, which no graph can."""
        self._forward(hidden, positions, blocks, attend_to_nothing)
        with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._forward(hidden, positions, blocks, attend_to_nothing)
        finally:
            torch.cuda.set_sync_debug_mode("default")


class _Recording:
    def __init__(
        self, forward: Forward, hidden: Tensor, positions: Tensor, blocks: range, pool: "torch.cuda._POOL_HANDLE"
    ) -> None:
        self._hidden, self._positions, self._pool = hidden, positions, pool
        self._pieces: list[CUDAGraph] = []
        self._calls: list[tuple[int, list[Tensor], Options, Tensor]] = []
        self._begin_piece()
        try:
            self._result = forward(hidden, positions, blocks, self._interrupt)
        finally:
            self._pieces[-1].capture_end()

    def replay(self, hidden: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Rows never mix outside attention, so the padding may hold anything."""
        count = len(hidden)
        self._hidden[:count], self._positions[:count] = hidden, positions
        for piece, (layer, (query, key, value), options, attended) in zip(self._pieces, self._calls, strict=False):
            piece.replay()
            attended[:count] = attention(layer, query[:count], key[:count], value[:count], options)
        self._pieces[-1].replay()
        return self._result[:count]

    def _interrupt(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        attended = attend_to_nothing(layer, query, key, value, options)
        self._calls.append((layer, [query, key, value], options, attended))
        self._pieces[-1].capture_end()
        self._begin_piece()
        return attended

    def _begin_piece(self) -> None:
        self._pieces.append(CUDAGraph())
        self._pieces[-1].capture_begin(self._pool, capture_error_mode="thread_local")
