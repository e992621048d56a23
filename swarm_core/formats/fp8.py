"""Matrices of 8-bit floats, with a scale for each tensor, row or block. Their parts are "weight" and "scales"."""

import numpy as np

from swarm_core.formats.format import Format, Parts, as_rows
from swarm_core.formats.quantized import FLOAT32, SMALLEST_BLOCK, Array, Form, Quantized, Rows, block_for

NAME = "F8_E4M3"
Block = tuple[int, int] | None  # The rows and columns that share a scale, if the config says.


def fp8_format(shape: tuple[int, ...], scales_shape: tuple[int, ...], block: Block) -> Format:
    """Raises ValueError if such scales don't fit such a matrix, or stack of matrices."""
    if len(shape) < 2 or len(scales_shape) > len(shape):
        raise ValueError(f"scales of {scales_shape} don't fit weights of {shape}")
    grid = (*scales_shape, *[1] * (len(shape) - len(scales_shape)))
    if any(count not in (1, length) for count, length in zip(grid[:-2], shape[:-2], strict=True)):
        raise ValueError(f"scales of {scales_shape} don't fit weights of {shape}")
    outputs, depth = shape[-2:]
    down, along = (_sharing(grid[axis], shape[axis], block and block[axis]) for axis in (-2, -1))
    fits_blocks = along >= depth or along % SMALLEST_BLOCK == 0
    form = Form("FP8", 8, block_for(along, depth), is_float=True, scale_type=FLOAT32) if fits_blocks else None

    def decode(parts: Parts, rows: Array) -> Rows:
        scales = np.broadcast_to(parts["scales"].reshape(grid), (*shape[:-2], *grid[-2:])).reshape(-1, *grid[-2:])
        own = scales[rows // outputs, rows % outputs // down].astype(np.float32)
        weights = as_rows(parts["weight"]).take(rows, 0)
        if form is None:
            widened: Array = weights.astype(np.float32) * own[:, np.arange(depth) // along]
            return widened
        return Quantized(form, weights.view(np.uint8), own[:, np.arange(0, depth, form.block) // along])

    return Format(NAME, form or FLOAT32, decode)


def _sharing(scales: int, weights: int, stated: int | None) -> int:
    """Return how many weights along an axis share one of its scales."""
    size = stated if stated and 1 < scales < weights else weights // max(scales, 1)
    if not size or -(-weights // size) != scales:
        raise ValueError(f"{scales} scales don't fit {weights} weights")
    return size
