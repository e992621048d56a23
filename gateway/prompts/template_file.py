"""The value of --chat-template."""

from pathlib import Path

from swarm_core.errors import first_line
from swarm_core.text_files import encoding_of

MAX_BYTES = 1 << 20


def read_template(given: str) -> str:
    """`given` is a template, or the path of one."""
    if "{{" in given or "{%" in given:
        return given
    try:
        with Path(given).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES)
        text = data.decode(encoding_of(data))
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"it is neither a Jinja template nor a UTF-8 file of one ({first_line(error)})") from error
    if "{{" not in text and "{%" not in text:
        raise ValueError(f"{given} holds no Jinja template")
    return text
