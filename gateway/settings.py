"""The settings of `swarmgate gateway`."""

from pydantic import Field

from swarm_core.settings import CommaSeparated, Port, ThreadSettings


class HttpSettings(ThreadSettings):
    host: str = Field("127.0.0.1", min_length=1)
    """Address for HTTP (default: 127.0.0.1). Whoever can reach it can use the models."""

    port: Port = 8000
    """Port for HTTP, or 0 for a free one (default: 8000)."""


class GatewaySettings(HttpSettings):
    join: str = Field(repr=False)
    """The swarm's invite, or a file that holds it."""

    model: CommaSeparated = []
    """A hub id or folder to offer; the first is the default. May be repeated (default: the swarm's hub models)."""
