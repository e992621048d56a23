"""A safetensors checkpoint, read one tensor at a time.

Tensors are copied from the file, not mapped, so a server's memory never holds a weight twice.
"""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from swarm_core.errors import SwarmgateError, first_line
from swarm_core.models.files import Extent, Files, FolderFiles
from swarm_core.models.hub import HubFiles
from swarm_core.progress import Progress, unreported

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER_BYTES = 100 << 20
SAMPLE_BYTES = 1024


@dataclass(frozen=True)
class StoredTensor:
    format: str
    shape: tuple[int, ...]
    extent: Extent


def as_folder(model: str) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError):  # A name too long for a path, or an unknown ~user.
        if model and (path := Path(model).expanduser()).is_dir():
            return path
    return None


def open_checkpoint(model: str, revision: str | None = None, disk_limit: int | None = None) -> "Checkpoint":
    """`model` is a folder or a hub id."""
    folder = as_folder(model)
    if folder is None:
        return Checkpoint(HubFiles(model, revision, disk_limit))
    if revision:
        raise SwarmgateError(f"{model} is a folder, so it has no revisions. Leave --revision out.")
    return Checkpoint(FolderFiles(folder))


class Checkpoint:
    def __init__(self, files: Files) -> None:
        self.files, self.name = files, files.name
        path = files.document("config.json")
        if path is None:
            raise SwarmgateError(f"{self.name} has no config.json. Name a model in transformers' format.")
        self._raw_config = self._json(path)
        self.config = self._read_config(path)
        self.block_count: int = self.config.num_hidden_layers

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        prefixes = [Extent(name, 0, 8) for name in self._weight_files()]
        sizes = [int.from_bytes(prefix, "little") for prefix in self._bytes(prefixes)]
        try:
            if not all(0 < size <= MAX_HEADER_BYTES for size in sizes):
                raise ValueError("no safetensors header")
            headers = [Extent(prefix.file, 8, 8 + size) for prefix, size in zip(prefixes, sizes, strict=True)]
            return {
                name: _stored(header, entry)
                for header, text in zip(headers, self._bytes(headers), strict=True)
                for name, entry in json.loads(text).items()
                if name != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SwarmgateError(
                f"The weights of {self.name} are damaged ({first_line(error)}). Download them again; "
                "in a git clone, run: git lfs pull"
            ) from error

    @cached_property
    def dtype(self) -> torch.dtype:
        """The format of the largest tensor."""
        return self.dtype_of(max(self.tensors, key=lambda name: self.tensors[name].extent.size))

    @cached_property
    def fingerprint(self) -> str:
        """The same for every copy of these weights, in a folder or on the hub, however they are sharded."""
        names = sorted(self.tensors)
        ignored = ("transformers_version", "_name_or_path")
        config = {key: value for key, value in self._raw_config.items() if key not in ignored}
        headers = [(name, self.tensors[name].format, self.tensors[name].shape) for name in names]
        digest = hashlib.sha256(json.dumps([config, headers], sort_keys=True).encode())
        # One tensor of each kind, since a fine-tune may change only some kinds.
        kinds = {re.sub(r"\d+", "", name): self.tensors[name].extent for name in names}
        samples = [Extent(file, max(start, stop - SAMPLE_BYTES), stop) for file, start, stop in kinds.values()]
        for sample in self._bytes([sample for sample in samples if sample.size]):
            digest.update(sample)
        return digest.hexdigest()[:32]

    def dtype_of(self, name: str) -> torch.dtype:
        stored = self.tensors[name].format
        if stored not in DTYPES:
            raise self._quantized(f"{name} is {stored}")
        return DTYPES[stored]

    def fetch(self, names: Iterable[str], progress: Progress) -> None:
        self.files.fetch([self.tensors[name].extent for name in names], progress)

    def is_here(self, name: str) -> bool:
        return self.files.locate(self.tensors[name].extent)[0].exists()

    def read(self, name: str, rows: range | None = None) -> torch.Tensor:
        """A fetched tensor, or some rows of it."""
        stored, dtype = self.tensors[name], self.dtype_of(name)
        tensor = torch.empty(stored.shape if rows is None else (len(rows), *stored.shape[1:]), dtype=dtype)
        skipped = 0 if rows is None else rows.start * math.prod(stored.shape[1:]) * dtype.itemsize
        self._read_into(memoryview(tensor.view(-1).view(torch.uint8).numpy().data), stored.extent, skipped)
        return tensor

    def _bytes(self, extents: Sequence[Extent]) -> list[bytearray]:
        self.files.fetch(extents, unreported)
        buffers = [bytearray(extent.size) for extent in extents]
        for buffer, extent in zip(buffers, extents, strict=True):
            self._read_into(memoryview(buffer), extent, 0)
        return buffers

    def _read_into(self, buffer: memoryview, extent: Extent, skipped: int) -> None:
        path, offset = self.files.locate(extent)
        with path.open("rb") as file:
            file.seek(offset + skipped)
            if file.readinto(buffer) != len(buffer):
                raise SwarmgateError(f"{path} is cut short. Delete it, and download {self.name} again.")

    def _weight_files(self) -> list[str]:
        if self.files.has_weights(SINGLE_FILE):
            return [SINGLE_FILE]
        index = self.files.document(INDEX_FILE)
        if index is None:
            raise SwarmgateError(f"{self.name} has no safetensors weights. Use a copy of the model that has them.")
        names = sorted({str(name) for name in self._json(index).get("weight_map", {}).values()})
        if not names or any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in names):
            raise SwarmgateError(f"{INDEX_FILE} of {self.name} must name files inside the model's folder.")
        return names

    def _read_config(self, path: Path) -> PreTrainedConfig:
        if settings := self._raw_config.get("quantization_config") or self._raw_config.get("quantization"):
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            raise self._quantized(str(method or "unknown method"))
        family = str(self._raw_config.get("model_type"))
        config: PreTrainedConfig | None = None
        if family in CONFIG_MAPPING:
            try:
                config = AutoConfig.from_pretrained(path, trust_remote_code=False)
            except Exception as error:  # Each config class validates in its own way.
                raise SwarmgateError(f"config.json of {self.name} is not valid: {first_line(error)}.") from error
        if config is None or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.sub_configs:
            raise SwarmgateError(
                f"{self.name} has the architecture {family!r}, which is not a text decoder that transformers "
                "defines. Choose a model from docs/models.md."
            )
        return config

    def _quantized(self, how: str) -> SwarmgateError:
        return SwarmgateError(
            f"{self.name} is already quantized ({how}), which Swarmgate can't read. "
            "Use its original in bfloat16, float16 or float32."
        )

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise SwarmgateError(f"Can't read {path}: {first_line(error)}. Repair it or download it again.") from error


def _stored(header: Extent, entry: dict[str, Any]) -> StoredTensor:
    start, stop = entry["data_offsets"]
    stored = StoredTensor(
        entry["dtype"], tuple(entry["shape"]), Extent(header.file, header.stop + start, header.stop + stop)
    )
    if stored.format in DTYPES and math.prod(stored.shape) * DTYPES[stored.format].itemsize != stored.extent.size:
        raise ValueError("a tensor's shape does not match its size")
    return stored
