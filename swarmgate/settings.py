"""The settings of `swarmgate up`."""

from pathlib import Path

from pydantic import Field

from gateway.settings import HttpSettings
from server.settings import TuningSettings


class UpSettings(HttpSettings, TuningSettings):
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """A hub id or a folder (default: HuggingFaceTB/SmolLM2-360M-Instruct)."""

    servers: int | None = Field(None, ge=1)
    """How many block servers share the model (default: 3)."""

    invite_file: Path | None = None
    """Write the swarm's invite here, for more nodes on this machine."""
