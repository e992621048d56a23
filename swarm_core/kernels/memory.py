"""Memory taken straight from the operating system: zeroed, resident only once written, and returnable."""

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np

from swarm_core.kernels.compiling import Array


class Region:
    def __init__(self, size: int) -> None:
        self.buffer = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def give_back(self, start: int, size: int) -> None:
        """Free the whole system pages in a range. What they held is lost."""
        first = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
        last = (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
        if last > first:
            # macOS takes MADV_DONTNEED as a hint only.
            self.buffer.madvise(mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED, first, last - first)


def weight_array(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros in huge pages where the system has them, since every token reads all of it."""
    count = math.prod(shape)
    region = Region(count * np.dtype(dtype).itemsize)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region.buffer.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region.buffer, dtype, count).reshape(shape)
