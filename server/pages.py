"""Which cache pages are free. It holds no tensors."""

from collections.abc import Callable

from swarm_core.kernels.attention import PAGE_TOKENS


class PageTable:
    def __init__(self, count: int, on_free: Callable[[list[int]], None]) -> None:
        self.count, self._on_free = count, on_free
        self._free = list(reversed(range(count)))

    @property
    def used(self) -> int:
        return self.count - len(self._free)

    def resize(self, pages: list[int], tokens: int) -> bool:
        """Grow or shrink a session's list to hold `tokens`.

        It never waits, and changes nothing unless it succeeds, so there is no half-made allocation to lose.
        """
        wanted = -(-tokens // PAGE_TOKENS)
        if wanted - len(pages) > len(self._free):
            return False
        pages.extend(self._free.pop() for _ in range(wanted - len(pages)))
        if freed := pages[wanted:]:
            del pages[wanted:]
            self._on_free(freed)
            self._free += freed
        return True
