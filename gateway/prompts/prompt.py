"""A prompt, with all that it means for its reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gateway.replies.parser import Layout
from gateway.replies.stops import Cutter, StopFinder
from swarm_core.generation.sampling import Constraint


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    param: str  # The field that it came from.
    before_reply: Sequence[int] = ()  # The tokens whose text the reply's joins, if any.
    healed: str = ""  # Text that the reply starts with and that the client has already.
    layout: Layout = field(default_factory=Layout)
    constraint: Constraint | None = None
    end_tokens: frozenset[int] = frozenset()  # Beside the model's.
    cutter: Callable[[Sequence[str]], Cutter] = StopFinder  # Given the request's stop strings.
    echo: str | None = None  # Text to send before the reply.
    scores_echo: bool = False
    truncated: bool = False
    warms: bool = False  # It is computed even if no reply is wanted.
