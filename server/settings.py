"""The settings of `swarmgate serve`."""

from pathlib import Path
from typing import Self

from pydantic import ByteSize, Field, IPvAnyAddress, field_validator, model_validator

from swarm_core.blocks import parse_blocks
from swarm_core.settings import CommaSeparated, Port, ThreadSettings


class TuningSettings(ThreadSettings):
    """What `up` passes on to its servers."""

    revision: str | None = None
    """Branch, tag or commit of a hub model (default: the one that the swarm uses, else main)."""

    device: str | None = None
    """cpu, mps, cuda or cuda:N (default: the best one here)."""

    cache_size: ByteSize = Field(ByteSize(2 << 30), gt=0)
    """Most memory for a server's attention cache (default: 2GiB)."""


class ServerSettings(TuningSettings):
    model: str
    """A hub id or a folder."""

    blocks: str | None = None
    """The layers to hold, as A:B, from A up to but without B (default: all)."""

    new_swarm: bool = False
    """Start a swarm, and give out its invite."""

    join: str | None = Field(None, repr=False)
    """The swarm's invite, or a file that holds it."""

    invite_file: Path | None = None
    """Write an invite here, once this node can be joined."""

    host: str | None = None
    """Address to listen on (default: loopback, or all of them if the swarm spans machines)."""

    port: Port = 0
    """TCP port for other nodes (default: a free one)."""

    public_ip: IPvAnyAddress | None = None
    """The address at which other machines reach this one."""

    announce: CommaSeparated = []
    """A multiaddress at which others reach this node, such as a forwarded port. May be repeated."""

    @field_validator("blocks")
    @classmethod
    def _check_blocks(cls, text: str | None) -> str | None:
        if text is not None:
            parse_blocks(text)
        return text

    @model_validator(mode="after")
    def _check_swarm(self) -> Self:
        if self.new_swarm == (self.join is not None):
            raise ValueError("Give either --new-swarm, to start a swarm, or --join INVITE, to add to one")
        return self
