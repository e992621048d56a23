"""The routing library: models, runners and the network. It knows nothing of HTTP."""

import os

# huggingface_hub reads this when it is imported. The hub is asked for models and told nothing else.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__: list[str] = []
