"""A model's files, as small documents and as byte ranges of large ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from swarm_core.errors import SwarmgateError
from swarm_core.progress import Progress


class Extent(NamedTuple):
    file: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Files(Protocol):
    name: str
    commit: str | None  # None for a folder.

    def document(self, name: str) -> Path | None:
        """A small file on this machine, or None if the model has no such file."""

    def tokenizer_folder(self) -> Path:
        """A folder with the configs and the tokenizer."""

    def has_weights(self, name: str) -> bool: ...

    def fetch(self, extents: Sequence[Extent], progress: Progress) -> None:
        """Make these ranges available to `locate`."""

    def locate(self, extent: Extent) -> tuple[Path, int]:
        """The file on this machine that holds a fetched range, and where in it the range starts."""


class FolderFiles:
    commit: str | None = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self.name = self._folder.name

    def document(self, name: str) -> Path | None:
        return self._folder / name if self.has_weights(name) else None

    def tokenizer_folder(self) -> Path:
        return self._folder

    def has_weights(self, name: str) -> bool:
        return (self._folder / name).is_file()

    def fetch(self, extents: Sequence[Extent], progress: Progress) -> None:
        for extent in extents:
            path = self._folder / extent.file
            if not path.is_file() or path.stat().st_size < extent.stop:
                raise SwarmgateError(f"{path} is missing or cut short. Copy or download it again.")

    def locate(self, extent: Extent) -> tuple[Path, int]:
        return self._folder / extent.file, extent.start
