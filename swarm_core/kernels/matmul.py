"""Products of float32 rows with weights that keep their checkpoint's width, or are quantized."""

from functools import cache

import numpy as np
import torch

from swarm_core.kernels.compiling import Array, compile_lock, entry_point, kernel
from swarm_core.kernels.memory import weight_array
from swarm_core.kernels.team import Team, first_task, next_task
from swarm_core.kernels.tile import MAX_ROWS, PANEL, most_panels, multiply_tile
from swarm_core.settings import Quant

Format = torch.dtype | Quant
STORED_AS: dict[Format, type] = {
    torch.bfloat16: np.uint16,
    torch.float16: np.int16,
    torch.float32: np.float32,
    "int8": np.int8,
    "int4": np.uint8,
}
FORMATS = {np.dtype(kind): name for name, kind in STORED_AS.items()}
LONG_PANEL = 256  # Steps. Those of weights are longer, and those of a cache page shorter.
PRODUCTS_WORTH_A_THREAD = 1 << 19  # Below this, a helper would wake too late to help.


def padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


def empty_panels(count: int, outputs: int, depth: int, stored_as: Format) -> Array:
    """Room for `count` matrices of one shape: [count, panels, rows, 16]."""
    return weight_array((count, padded(outputs) // PANEL, _panel_rows(depth, stored_as), PANEL), STORED_AS[stored_as])


def pack_rows(panels: Array, first_output: int, weight: torch.Tensor) -> None:
    """Write `weight`, [outputs, depth], at a multiple of 16 outputs."""
    stored_as, first = FORMATS[panels.dtype], first_output // PANEL
    if len(weight) % PANEL:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % PANEL))
    target = panels[first : first + len(weight) // PANEL]
    if True:
        bits = weight.to(stored_as).view(torch.int16 if stored_as.itemsize == 2 else stored_as)
        target[:] = bits.numpy().view(panels.dtype).reshape(len(target), PANEL, -1).transpose(0, 2, 1)


def _panel_rows(depth: int, stored_as: Format) -> int:
    return depth


def multiply(team: Team, x: torch.Tensor, panels: Array, outputs: int) -> torch.Tensor:
    """x[..., depth] @ weight.T, for a weight in panels."""
    # In numpy, whose calls cost far less than torch's once the weights have emptied the processor's caches.
    rows, stored_as = np.ascontiguousarray(x.numpy().reshape(-1, x.shape[-1])), FORMATS[panels.dtype]
    if _panel_rows(rows.shape[1], stored_as) != panels.shape[1] or rows.dtype != np.float32:
        raise ValueError(f"{rows.dtype} rows of {rows.shape[1]} don't fit panels with rows of {panels.shape[1]}")
    out = np.empty((len(rows), len(panels) * PANEL), np.float32)
    members = min(team.size, 1 + len(rows) * panels.size // PRODUCTS_WORTH_A_THREAD)
    team.run(_multiply, members, rows, panels, out, phases=1, members=members)
    return torch.from_numpy(np.ascontiguousarray(out[:, :outputs]).reshape(*x.shape[:-1], outputs))


@cache
def compile_multiply(stored_as: Format) -> None:
    with compile_lock():
        multiply(Team(1), torch.zeros(1, 1), empty_panels(1, 1, 1, stored_as)[0], 1)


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
    together = most_panels(-(-rows // max(tiles, 1)))
    # Plain weights wait for memory, which gives a tenth more to one stream than to four. Codes would wait for
    # one panel's single chain of sums instead.
    if tiles == 1 and depth > LONG_PANEL and panels.itemsize > 1 and most_panels(MAX_ROWS) > 1:
        together = 1
    step_bytes = PANEL * panels.itemsize if panels.itemsize > 1 else -(-panels.strides[0] // depth)
    first = 0
    while first < len(panels):
        count = together
        while first + count > len(panels):
            count //= 2
        for tile in range(tiles):
            if tiles == 1:
                pace, ahead = step_bytes, 4096 // count
            else:
                # Each tile fetches its part of the next panels, so memory is read while all of them compute.
                pace = -(-step_bytes // tiles)
                ahead = panels.strides[0] * count + tile * pace * depth
            top, bottom = rows * tile // tiles, rows * (tile + 1) // tiles
            target = out[top:bottom, first * PANEL :]
            multiply_tile(x[top:bottom], panels[first : first + count], target, add, ahead, pace)
        first += count
