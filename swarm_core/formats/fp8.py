"""Checkpoints whose matrices are 8-bit floats, with a scale for each tensor, row or block."""

from typing import Any

import torch
from torch import Tensor

FORMAT, STORED_AS, WIDENED = "F8_E4M3", torch.float8_e4m3fn, torch.bfloat16
SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Both multiply, whatever the name says.
Block = tuple[int, int] | None  # The rows and columns that share a scale, if the config says.


def block_of(settings: Any) -> Block:
    """From a `quantization_config`. Raises ValueError, with the method's name, for one that is not FP8."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method in ("fp8", "fbgemm_fp8"):
        return _block(settings.get("weight_block_size"))
    if method == "compressed-tensors" and settings.get("format") in ("float-quantized", "naive-quantized"):
        schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
        blocks = {_block(scheme.get("block_structure")) for scheme in schemes}
        is_plain = len(blocks) == 1 and not settings.get("transform_config")
        if is_plain and all((scheme.get("type"), scheme.get("num_bits")) == ("float", 8) for scheme in schemes):
            return blocks.pop()
    raise ValueError(method or "unknown method")


def widen(weight: Tensor, scales: Tensor, block: Block, rows: range, outputs: int) -> Tensor:
    """`weight` is these rows of a matrix that has `outputs`, or of each matrix in a stack."""
    if scales.ndim < weight.ndim:
        scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
    for axis, length, wanted in ((-2, outputs, rows), (-1, weight.shape[-1], range(weight.shape[-1]))):
        count = scales.shape[axis]
        size = block[axis] if block and 1 < count < length else length // count
        if not size or -(-length // size) != count:
            raise ValueError(f"{count} scales don't fit {length} weights")
        if count > 1:
            scales = scales.index_select(axis, torch.arange(wanted.start, wanted.stop) // size)
    return (weight.float() * scales.float()).to(WIDENED)


def _block(given: Any) -> Block:
    return (int(given[0]), int(given[1])) if given else None
