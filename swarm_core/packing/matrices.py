"""A linear layer's weights, or each expert's, in a form that a device multiplies by."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from swarm_core.formats.stack import Stack


class Matrices(Protocol):
    def apply(self, x: Tensor, bias: Tensor | None, index: int = 0) -> Tensor: ...


Pack = Callable[[Stack], Matrices]


def pack_by_layout(stack: Stack, pack: Pack) -> Matrices:
    """Pack a stack whose outputs may be in several formats, as an expert's gate and its up projection can be."""
    return pack(stack) if len(stack.layouts) == 1 else _SideBySide(stack, pack)


class _SideBySide:
    def __init__(self, stack: Stack, pack: Pack) -> None:
        groups = stack.outputs_by_layout()
        self._parts = [pack(stack.with_outputs(outputs)) for outputs in groups]
        self._order = torch.from_numpy(np.concatenate(groups).argsort())

    def apply(self, x: Tensor, bias: Tensor | None, index: int = 0) -> Tensor:
        self._order = self._order.to(x.device)
        result = torch.cat([part.apply(x, None, index) for part in self._parts], -1)[..., self._order]
        return result if bias is None else result + bias
