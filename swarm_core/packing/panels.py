"""Matrices in panels of 16 outputs, for our CPU kernels."""

from torch import Tensor

from swarm_core.formats.format import TORCH_TYPES, to_torch
from swarm_core.formats.quantized import FLOAT32, Form, widen
from swarm_core.formats.stack import Stack
from swarm_core.kernels.matmul import compile_multiply, empty_panels, multiply, pack_rows
from swarm_core.kernels.team import Team


class Panels:
    def __init__(self, stack: Stack, team: Team) -> None:
        stored_as = TORCH_TYPES[FLOAT32 if isinstance(stack.layout, Form) else stack.layout]
        compile_multiply(stored_as)
        self._panels = empty_panels(stack.count, stack.outputs, stack.depth, stored_as)
        self._team, self._outputs = team, stack.outputs
        for index, first, rows in stack.chunks():
            pack_rows(self._panels[index], first, to_torch(widen(rows)))

    def apply(self, x: Tensor, bias: Tensor | None, index: int = 0) -> Tensor:
        result = multiply(self._team, x, self._panels[index], self._outputs)
        return result if bias is None else result + bias
