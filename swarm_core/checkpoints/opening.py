"""Open what a user names as a model."""

import contextlib
from pathlib import Path

from swarm_core.checkpoints.checkpoint import Checkpoint
from swarm_core.checkpoints.files import Files, FolderFiles
from swarm_core.checkpoints.hub import HubFiles
from swarm_core.checkpoints.safetensors import SafetensorsCheckpoint
from swarm_core.errors import SwarmgateError


def as_folder(model: str) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError):  # A name too long for a path, or an unknown ~user.
        if model and (path := Path(model).expanduser()).is_dir():
            return path
    return None


def open_files(model: str, revision: str | None = None, disk_limit: int | None = None) -> Files:
    """`model` is a folder or a hub id."""
    folder = as_folder(model)
    if folder and revision:
        raise SwarmgateError(f"{model} is a folder, so it has no revisions. Leave --revision out.")
    return FolderFiles(folder) if folder else HubFiles(model, revision, disk_limit)


def open_checkpoint(
    model: str, revision: str | None = None, disk_limit: int | None = None, allow_pickle: bool = False
) -> Checkpoint:
    return SafetensorsCheckpoint(open_files(model, revision, disk_limit), allow_pickle)
