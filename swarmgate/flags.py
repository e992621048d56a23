"""Make a command's flags from its settings class, so that each setting is declared once."""

import argparse
from typing import Any, TypeVar, get_origin

from pydantic import ValidationError

from swarm_core.errors import SwarmgateError
from swarm_core.settings import Settings

Chosen = TypeVar("Chosen", bound=Settings)


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    for name, field in kind.model_fields.items():
        options: dict[str, Any] = {"help": field.description, "default": argparse.SUPPRESS}
        if _is_positional(kind, name):
            parser.add_argument(name, nargs="?", metavar=name.upper(), **options)
        elif field.annotation is bool:
            parser.add_argument(_flag(name), dest=str(field.validation_alias or name), action="store_true", **options)
        else:
            action = "append" if get_origin(field.annotation) is list else "store"
            parser.add_argument(_flag(name), action=action, metavar="INVITE" if name == "join" else None, **options)


def read_settings(kind: type[Chosen], flags: dict[str, Any]) -> Chosen:
    try:
        return kind(**flags)
    except ValidationError as errors:
        error = errors.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:
            raise SwarmgateError(f"{problem}.") from errors
        name = str(error["loc"][0])
        if name not in kind.model_fields:  # A variable's own name.
            raise SwarmgateError(f"Bad {name.upper()}: {problem}.") from errors
        flag = name.upper() if _is_positional(kind, name) else _flag(name)
        if error["type"] == "missing":
            raise SwarmgateError(f"{flag} is required: {kind.model_fields[name].description}") from errors
        source = flag if name in flags else f"SWARMGATE_{name.upper()}"
        raise SwarmgateError(f"Bad {source}: {problem}.\n{flag}: {kind.model_fields[name].description}") from errors


def _is_positional(kind: type[Settings], name: str) -> bool:
    return name == "model" and kind.model_fields[name].annotation is str


def _flag(name: str) -> str:
    return "--" + name.removeprefix("as_").replace("_", "-")
