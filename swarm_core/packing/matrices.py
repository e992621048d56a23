"""A linear layer's weights, or each expert's, in a form that a device multiplies by."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from swarm_core.kernels.matmul import Format, compile_multiply, empty_panels, multiply, pack_rows
from swarm_core.kernels.quantizing import GROUP, in_groups, quantize, two_to_a_byte
from swarm_core.kernels.team import Team
from swarm_core.settings import Quant

Shape = tuple[int, int, int]  # Matrices, outputs, depth.


class Matrices(Protocol):
    def write(self, index: int, first_output: int, rows: Tensor) -> None:
        """`first_output` is a multiple of 16."""

    def apply(self, x: Tensor, bias: Tensor | None, index: int = 0) -> Tensor: ...


class Panels:
    """For our CPU kernels."""

    def __init__(self, shape: Shape, stored_as: Format, team: Team) -> None:
        compile_multiply(stored_as)
        self._panels, self._team, self._outputs = empty_panels(*shape, stored_as), team, shape[1]

    def write(self, index: int, first_output: int, rows: Tensor) -> None:
        pack_rows(self._panels[index], first_output, rows)

    def apply(self, x: Tensor, bias: Tensor | None, index: int = 0) -> Tensor:
        result = multiply(self._team, x, self._panels[index], self._outputs)
        return result if bias is None else result + bias


class Codes:
    """Quantized, for any device. Each product widens its matrix first, so this saves memory and not time."""

    def __init__(self, shape: Shape, quant: Quant, device: torch.device, dtype: torch.dtype) -> None:
        count, outputs, self._depth = shape
        self._quant, groups = quant, in_groups(self._depth) // GROUP
        width = GROUP // 2 if quant == "int4" else GROUP
        self._codes = torch.empty(count, outputs, groups, width, dtype=torch.int8, device=device)
        self._scales = torch.empty(count, outputs, groups, 1, dtype=dtype, device=device)

    def write(self, index: int, first_output: int, rows: Tensor) -> None:
        codes, scales = quantize(rows, self._quant)
        place = (index, slice(first_output, first_output + len(rows)))
        self._codes[place].copy_(two_to_a_byte(codes) if self._quant == "int4" else codes)
        self._scales[place].copy_(scales[..., None])

    def apply(self, x: Tensor, bias: Tensor | None, index: int = 0) -> Tensor:
        codes = self._codes[index]
        if self._quant == "int4":
            codes = torch.stack([(codes << 4) >> 4, codes >> 4], -1).flatten(-2)
        return linear(x, (codes * self._scales[index]).flatten(1)[:, : self._depth], bias)
