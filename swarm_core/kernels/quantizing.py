"""Weights as small integers, with one bfloat16 scale for each 32 along a row."""

import numpy as np
import torch
from torch import Tensor

from swarm_core.kernels.compiling import Array, kernel, loose_entry_point
from swarm_core.kernels.rowwise import larger
from swarm_core.settings import Quant

GROUP = 32
BITS = {"int8": 8, "int4": 4}
# Shares of the full range for a group's largest weight. At 4 bits, a little off it often fits the rest better.
TRIED = {8: (0.992,), 4: (1.0, 0.875, 0.92, 0.96, 1.04, 1.08, 1.13, 1.19, -0.875, -0.92, -0.96)}


def in_groups(depth: int) -> int:
    return -(-depth // GROUP) * GROUP


def bytes_per_weight(quant: Quant) -> float:
    return BITS[quant] / 8 + 2 / GROUP


def quantize(weight: Tensor, quant: Quant) -> tuple[Tensor, Tensor]:
    """From [rows, depth]: int8 codes, [rows, groups, 32], and bfloat16 scales, [rows, groups]."""
    rows, depth = weight.shape
    groups = torch.nn.functional.pad(weight.float(), (0, in_groups(depth) - depth)).reshape(-1, GROUP).contiguous()
    codes, scales = torch.empty(groups.shape, dtype=torch.int8), torch.empty(len(groups))
    tried = np.array(TRIED[BITS[quant]], np.float32)
    _choose_scales(groups.numpy(), np.float32(1 << BITS[quant] - 1), tried, scales.numpy())
    scales = scales.bfloat16()
    _round(groups.numpy(), np.float32(1 << BITS[quant] - 1), scales.float().numpy(), codes.numpy())
    return codes.view(rows, -1, GROUP), scales.view(rows, -1)


def two_to_a_byte(codes: Tensor) -> Tensor:
    """4-bit codes, [..., 32], as [..., 16]. Each even one is a low half."""
    return (codes[..., 1::2] << 4) | (codes[..., ::2] & 15)


@loose_entry_point
def _choose_scales(groups: Array, half: np.float32, tried: Array, scales: Array) -> None:
    """The least squared error of those tried. The largest weight goes to the negative end, which has a level more."""
    for row in range(len(groups)):
        group, high, low = groups[row], np.float32(0), np.float32(0)
        for i in range(groups.shape[1]):
            high, low = larger(high, group[i]), larger(low, -group[i])
        extreme, best, scales[row] = high if high > low else -low, np.float32(0), 0
        if abs(extreme) < 1e-30:
            continue
        for share in tried:
            inverse, along, length = -half * share / extreme, np.float32(0), np.float32(0)
            for i in range(groups.shape[1]):
                code = _code(group[i] * inverse, half)
                along, length = along + code * group[i], length + code * code
            if along * along > best * length:
                best, scales[row] = along * along / length, along / length


@loose_entry_point
def _round(groups: Array, half: np.float32, scales: Array, codes: Array) -> None:
    for row in range(len(groups)):
        inverse = np.float32(1) / scales[row] if scales[row] else np.float32(0)
        for i in range(groups.shape[1]):
            codes[row, i] = np.int32(_code(groups[row, i] * inverse, half))


@kernel
def _code(value: np.float32, half: np.float32) -> np.float32:
    return np.float32(np.rint(-larger(-larger(value, -half), np.float32(1) - half)))
