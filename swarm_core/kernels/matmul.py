"""Products of float32 rows with weights that keep their checkpoint's width."""

from functools import cache

import numpy as np
import torch

from swarm_core.kernels.compiling import Array, compile_lock, entry_point, kernel
from swarm_core.kernels.memory import weight_array
from swarm_core.kernels.team import Team, first_task, next_task
from swarm_core.kernels.tile import MAX_ROWS, PANEL, multiply_tile

STORED_AS = {torch.bfloat16: np.uint16, torch.float16: np.int16, torch.float32: np.float32}
PRODUCTS_WORTH_A_THREAD = 1 << 19  # Below this, a helper would wake too late to help.


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def empty_panels(count: int, outputs: int, depth: int, dtype: torch.dtype) -> Array:
    """Room for `count` matrices of one shape: [count, panels, depth, 16]."""
    return weight_array((count, padded(outputs) // PANEL, depth, PANEL), STORED_AS[dtype])


def pack_rows(panels: Array, first_output: int, weight: torch.Tensor) -> None:
    """Write `weight`, [outputs, depth] in the panels' own format, at a multiple of 16 outputs."""
    bits = weight.view(torch.int16) if weight.element_size() == 2 else weight
    rows = bits.numpy().view(panels.dtype)
    for start in range(0, len(rows), PANEL):
        part = rows[start : start + PANEL]
        panels[(first_output + start) // PANEL, :, : len(part)] = part.T


def multiply(team: Team, x: torch.Tensor, panels: Array, outputs: int) -> torch.Tensor:
    """x[..., depth] @ weight.T, for a weight in panels."""
    rows = x.reshape(-1, x.shape[-1]).contiguous().numpy()
    if rows.shape[1] != panels.shape[1] or rows.dtype != np.float32:
        raise ValueError(f"expected float32 rows of {panels.shape[1]}, got {rows.dtype} rows of {rows.shape[1]}")
    out = torch.empty(len(rows), len(panels) * PANEL)
    members = min(team.size, 1 + len(rows) * panels.size // PRODUCTS_WORTH_A_THREAD)
    team.run(_multiply, members, rows, panels, out.numpy(), phases=1, members=members)
    return out[:, :outputs].reshape(*x.shape[:-1], outputs)


@cache
def compile_multiply(dtype: torch.dtype) -> None:
    with compile_lock():
        multiply(Team(1), torch.zeros(1, 1), empty_panels(1, 1, 1, dtype)[0], 1)


@entry_point
def _multiply(board: Array, member: int, members: int, x: Array, panels: Array, out: Array) -> None:
    shared_product(board[0], members, x, panels, out, np.bool_(False))


@kernel
def shared_product(phase: Array, members: int, x: Array, panels: Array, out: Array, add: np.bool_) -> None:
    """A phase in which a team divides a product by its outputs."""
    # Long tasks keep the prefetcher ahead; several for each member let them finish together.
    share = 4 * min(4, max(1, len(panels) // (16 * members)))
    tasks = -(-len(panels) // share)
    task = first_task(phase, tasks)
    while task >= 0:
        first = task * share
        product(x, panels[first : first + share], out[:, first * PANEL :], add)
        task = next_task(phase, tasks)


@kernel
def product(x: Array, panels: Array, out: Array, add: np.bool_) -> None:
    """out = x @ panels, or += with `add`, on one thread. Only the first `x.shape[1]` steps of depth are read."""
    rows, depth = x.shape
    tiles = -(-rows // MAX_ROWS)
    together = 4 // rows if 0 < rows <= 2 else 1
    step_bytes = PANEL * panels.itemsize
    first = 0
    while first < len(panels):
        count = together if first + together <= len(panels) else 1
        for tile in range(tiles):
            if tiles == 1:
                pace, ahead = step_bytes, 2048 // count
            else:
                # Each tile fetches its part of the next panel, so memory is read while all of them compute.
                pace = -(-step_bytes // tiles)
                ahead = panels.strides[0] + tile * pace * depth
            top, bottom = rows * tile // tiles, rows * (tile + 1) // tiles
            target = out[top:bottom, first * PANEL :]
            multiply_tile(x[top:bottom], panels[first : first + count], target, add, ahead, pace)
        first += count
