"""How slow start-up work reports itself."""

from collections.abc import Callable

# Called with a stage's name, its bytes done and its bytes in all. A total of zero means unknown.
Progress = Callable[[str, int, int], None]


def unreported(stage: str, done: int, total: int) -> None:
    """The progress of work that nobody watches."""
