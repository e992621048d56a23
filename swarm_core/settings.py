"""How settings are read: a flag wins over a SWARMGATE_* variable, which wins over `.env`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, IPvAnyAddress, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from swarm_core.errors import SwarmgateError


def split_commas(value: Any) -> Any:
    """Takes a variable's text, or the values of a repeated flag."""
    texts = [value] if isinstance(value, str) else value
    return [part.strip() for text in texts for part in str(text).split(",") if part.strip()]


DEFAULT_DISK_LIMIT = 200 << 30
Wire = Literal["float32", "float16", "bfloat16"]
Quant = Literal["none", "int8", "int4"]
Port = Annotated[int, Field(ge=0, le=65535)]
CommaSeparated = Annotated[list[str], BeforeValidator(split_commas)]  # A flag that may be repeated.


class Settings(BaseSettings):
    """Each field of a subclass is a flag and a variable, and its docstring is the flag's help."""

    model_config = SettingsConfigDict(
        env_prefix="SWARMGATE_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        extra="ignore",
        enable_decoding=False,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
    )


Chosen = TypeVar("Chosen", bound=Settings)


def read_settings(kind: type[Chosen], flags: dict[str, Any] | None = None) -> Chosen:
    """`flags` is None where there is no command line. An error never repeats a value, which may be secret."""
    try:
        return kind(**flags or {})
    except ValidationError as errors:
        error = errors.errors()[0]
    problem = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        raise SwarmgateError(f"{problem}.")
    name = str(error["loc"][0])
    if name not in kind.model_fields:  # A variable's own name.
        raise SwarmgateError(f"Bad {name.upper()}: {problem}.")
    variable, meaning = f"SWARMGATE_{name.upper()}", kind.model_fields[name].description
    flag = variable if flags is None else flag_of(kind, name)
    if error["type"] == "missing":
        raise SwarmgateError(f"{flag} is required: {meaning}")
    raise SwarmgateError(f"Bad {flag if name in (flags or {}) else variable}: {problem}.\n{flag}: {meaning}")


def flag_of(kind: type[Settings], name: str) -> str:
    """As it is on a command line, where a single model needs no flag."""
    if name == "model" and kind.model_fields[name].annotation is str:
        return name.upper()
    return "--" + name.removeprefix("as_").replace("_", "-")


class LogSettings(Settings):
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"
    """debug, info, warning or error (default: info)."""

    log_format: Literal["text", "json"] = "text"
    """text, or json for an object on each line (default: text)."""


class HomeSettings(Settings):
    home: Path = Path("~/.swarmgate")


class ComputeSettings(Settings):
    threads: int | None = Field(None, ge=1, le=1024)
    """CPU threads to compute with (default: one for each core)."""

    quant: Quant = "none"
    """none, int8 or int4: shrink the weights while loading, at some cost in quality (default: none)."""


class JoinSettings(Settings):
    join: str = Field(repr=False)
    """The swarm's invite, or a file that holds it."""


class NodeSettings(LogSettings):
    """For a node that others connect to."""

    new_swarm: bool = False
    """Start a swarm, or start again the one that this machine started, and give out its invite."""

    join: str | None = Field(None, repr=False)
    """The swarm's invite, or a file that holds it."""

    invite_file: Path | None = None
    """Write an invite here, once this node can be joined."""

    host: str | None = None
    """Address to listen on (default: loopback, or all of them if the swarm spans machines)."""

    port: Port = 0
    """TCP port for other nodes (default: a free one, which a swarm's first node keeps)."""

    public_ip: IPvAnyAddress | None = None
    """The address at which other machines reach this one."""

    announce: CommaSeparated = []
    """A multiaddress at which others reach this node, such as a forwarded port. May be repeated."""

    @model_validator(mode="after")
    def _check_swarm(self) -> Self:
        if self.new_swarm == (self.join is not None):
            raise ValueError("Give either --new-swarm, to start a swarm, or --join INVITE, to add to one")
        return self
