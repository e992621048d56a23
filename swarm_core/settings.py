"""How settings are read: a flag wins over a SWARMGATE_* variable, which wins over `.env`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, SettingsConfigDict


def _split(value: Any) -> Any:
    return [part for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Port = Annotated[int, Field(ge=0, le=65535)]
CommaSeparated = Annotated[list[str], BeforeValidator(_split)]  # A flag that may be repeated.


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


class HomeSettings(Settings):
    home: Path = Path("~/.swarmgate")


class ThreadSettings(Settings):
    threads: int | None = Field(None, ge=1, le=1024)
    """CPU threads to compute with (default: one for each core)."""
