"""Some of a model's parameters, fetched from its checkpoint and read under the model's own names."""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from swarm_core.checkpoints.checkpoint import Checkpoint
from swarm_core.errors import SwarmgateError
from swarm_core.formats import fp8
from swarm_core.kernels.matmul import padded
from swarm_core.models.internals import recipes
from swarm_core.models.skeleton import Skeleton
from swarm_core.progress import Progress

CHUNK_ELEMENTS = 1 << 20


class Source(Protocol):
    def shape(self, name: str) -> tuple[int, ...]: ...

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str) -> Tensor: ...

    def chunks(self, name: str) -> Iterator[tuple[int, Tensor]]: ...


class Weights:
    def __init__(self, checkpoint: Checkpoint, skeleton: Skeleton, names: Iterable[str], progress: Progress) -> None:
        self._checkpoint, self._skeleton, self._progress = checkpoint, skeleton, progress
        known = recipes(skeleton.model, checkpoint.tensors)
        self._recipes = {}
        for name in names:
            recipe = next((known[other] for other in [name, *skeleton.tied.get(name, [])] if other in known), None)
            if recipe is None:
                raise SwarmgateError(f"{checkpoint.name} lacks the tensor {name}. Use a complete checkpoint.")
            self._recipes[name] = recipe
            self.dtype(name)  # Refuses a format that we can't read, before any download.
            if stored := self._unconverted(name):
                self._check_shape(name, checkpoint.tensors[stored].shape)
        checkpoint.fetch({source for recipe in self._recipes.values() for source in recipe.sources}, progress)
        self._done, self._total = 0, sum(self._size(name) for name in self._recipes)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._skeleton.shapes[name]

    def dtype(self, name: str) -> torch.dtype:
        return self._checkpoint.dtype_of(next(iter(self._recipes[name].sources)))

    def read(self, name: str) -> Tensor:
        tensor = self._recipes[name].convert(self._skeleton.model, name, self._checkpoint.read)
        self._check_shape(name, tuple(tensor.shape))
        self._advance(tensor.nbytes)
        return tensor

    def mapped(self, name: str) -> Tensor:
        """The tensor where it lies on disk, for a table of which few rows are ever read."""
        stored = self._unconverted(name)
        if stored is None or self._checkpoint.tensors[stored].format == fp8.FORMAT:
            return self.read(name)
        extent = self._checkpoint.tensors[stored].extent
        path, offset = self._checkpoint.files.locate(extent)
        data = np.memmap(path, np.uint8, "c", offset, (extent.size,))
        self._advance(extent.size)
        return torch.from_numpy(data).view(self.dtype(name)).view(self._skeleton.shapes[name])

    def chunks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """A matrix, some rows at a time and each with its first row's number, so that it is never in memory twice."""
        stored = self._unconverted(name)
        if stored is None:
            yield 0, self.read(name)
            return
        rows, depth = self._skeleton.shapes[name]
        step = padded(max(1, CHUNK_ELEMENTS // depth))
        for row in range(0, rows, step):
            chunk = self._checkpoint.read(stored, range(row, min(row + step, rows)))
            self._advance(chunk.nbytes)
            yield row, chunk

    def _unconverted(self, name: str) -> str | None:
        """The stored tensor that is this parameter as it stands, if there is one."""
        recipe = self._recipes[name]
        return next(iter(recipe.sources)) if recipe.converter is None else None

    def _size(self, name: str) -> int:
        return math.prod(self._skeleton.shapes[name]) * self.dtype(name).itemsize

    def _advance(self, size: int) -> None:
        self._done += size
        self._progress("loading", self._done, self._total)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self._skeleton.shapes[name]:
            raise SwarmgateError(
                f"{name} of {self._checkpoint.name} has the shape {shape}, but config.json implies "
                f"{self._skeleton.shapes[name]}. Use the config that came with these weights."
            )
