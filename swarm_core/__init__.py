"""The routing library: models, runners and the network. It knows nothing of HTTP.

Only the names in `__all__` are public.
"""

import os
from typing import TYPE_CHECKING, Any

from swarm_core.errors import SwarmgateError

if TYPE_CHECKING:
    from swarm_core.library.model import SwarmModelForCausalLM

# huggingface_hub reads this when it is imported. The hub is asked for models and told nothing else.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = ["SwarmModelForCausalLM", "SwarmgateError"]


def __getattr__(name: str) -> Any:
    """On first use, since torch takes seconds to import and the command's `--help` must not."""
    if name != "SwarmModelForCausalLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from swarm_core.library.model import SwarmModelForCausalLM

    return SwarmModelForCausalLM
