"""Add adapters' updates to the rows of a pass that asked for them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from swarm_core.models.adapters import Update
from swarm_core.runners.interface import Segment


class Lora:
    def __init__(self, model: nn.Module, updates: Mapping[str, Mapping[str, Update]], device: torch.device) -> None:
        """`updates` is by adapter fingerprint, then by module."""
        self._device, self._count = device, 0
        self._rows: dict[str, Tensor] = {}
        for path in {path for own in updates.values() for path in own}:
            here = {adapter: own[path] for adapter, own in updates.items() if path in own}
            model.get_submodule(path).register_forward_hook(partial(self._add, here))

    @contextmanager
    def applied_to(self, segments: Sequence[Segment]) -> Iterator[None]:
        rows: defaultdict[str, list[int]] = defaultdict(list)
        for end, segment in zip(accumulate(segment.size for segment in segments), segments, strict=True):
            if segment.adapter and segment.size:
                rows[segment.adapter] += range(end - segment.size, end)
        self._count = sum(segment.size for segment in segments)
        self._rows = {adapter: torch.tensor(own, device=self._device) for adapter, own in rows.items()}
        try:
            yield
        finally:
            self._rows = {}

    def _add(self, updates: dict[str, Update], module: nn.Module, given: tuple[Tensor], output: Tensor) -> Tensor:
        for adapter in self._rows.keys() & updates.keys():
            rows, (down, up) = self._rows[adapter], updates[adapter]
            change = linear(linear(given[0].reshape(self._count, down.shape[1])[rows], down), up)
            output = output.reshape(self._count, len(up)).index_add(0, rows, change).view_as(output)
        return output
