"""The settings of `swarmgate gateway`."""

from pydantic import ByteSize, Field

from swarm_core.settings import CommaSeparated, JoinSettings, Port, ThreadSettings


class HttpSettings(ThreadSettings):
    """What `up` shares with `gateway`."""

    host: str = Field("127.0.0.1", min_length=1)
    """Address for HTTP (default: 127.0.0.1). Whoever can reach it can use the models."""

    port: Port = 8000
    """Port for HTTP, or 0 for a free one (default: 8000)."""

    max_queue: int = Field(256, ge=0)
    """How many requests may wait for room, for each model (default: 256)."""

    queue_timeout: float = Field(120, ge=0, le=86400)
    """Seconds from its arrival that a request may wait for room; with 0 it fails at once (default: 120)."""

    recovery_timeout: float = Field(30, ge=0, le=86400)
    """Seconds that a reply waits for a server to replace a lost one (default: 30)."""


class GatewaySettings(HttpSettings, JoinSettings):
    model: CommaSeparated = []
    """A hub id or folder to offer; the first is the default. May be repeated (default: the swarm's hub models)."""

    memory: ByteSize | None = Field(None, gt=0)
    """Offer no more models than fit in this, such as 4GiB (default: 90 percent of what is free)."""
