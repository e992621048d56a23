"""A span laid across several devices, a run of blocks on each."""

from collections.abc import Sequence

from torch import Tensor

from swarm_core.runners.interface import Runner, Segment, Store


class _Stores:
    """A page has the same number on every device."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores, self.count, self.outputs = stores, min(store.count for store in stores), stores[0].outputs

    def copy(self, source: int, target: int) -> None:
        for store in self._stores:
            store.copy(source, target)

    def release(self, pages: Sequence[int]) -> None:
        for store in self._stores:
            store.release(pages)


class Chain:
    def __init__(self, runners: Sequence[Runner]) -> None:
        self.runners, self.span = runners, range(runners[0].span.start, runners[-1].span.stop)
        self.store = _Stores([runner.store for runner in runners])

    def progress(self) -> int:
        return sum(runner.progress() for runner in self.runners)

    def run(self, hidden: Tensor, segments: Sequence[Segment], blocks: range) -> Tensor:
        for runner in self.runners:
            if own := range(max(blocks.start, runner.span.start), min(blocks.stop, runner.span.stop)):
                hidden = runner.run(hidden, segments, own)
        return hidden
