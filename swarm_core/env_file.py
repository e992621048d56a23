"""Read `.env` in any encoding that an editor saves, and pass over none of our lines in silence."""

import io
from collections.abc import Mapping
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream
from pydantic_settings import EnvSettingsSource

from swarm_core.errors import SwarmgateError
from swarm_core.text_files import encoding_of

PATH = Path(".env")


def read_env_file() -> dict[str, str]:
    """By names in lower case."""
    try:
        data = PATH.read_bytes()
    except (FileNotFoundError, IsADirectoryError):  # Some call their virtual environment that.
        return {}
    except OSError as error:
        raise SwarmgateError(f"Can't read {PATH.absolute()}: {error.strerror}. Check its permissions.") from error
    understood = []
    for line in parse_stream(io.StringIO(data.decode(encoding_of(data), "replace"), newline=None)):
        text = line.original.string
        if line.key and line.value is not None:
            understood.append(text)
        elif (line.key or line.error) and "SWARMGATE_" in text.upper():
            number = line.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise SwarmgateError(
                f"Line {number} of {PATH.absolute()} can't be read. Write NAME=value, with one pair of quotes or none."
            )
    return {name.lower(): value or "" for name, value in dotenv_values(stream=io.StringIO("".join(understood))).items()}


class EnvFile(EnvSettingsSource):
    def _load_env_vars(self) -> Mapping[str, str]:
        return read_env_file()
