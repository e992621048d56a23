"""A safetensors checkpoint, read one tensor at a time.

Tensors are copied from the file, not mapped, so a server's memory never holds a weight twice.
"""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from swarm_core.checkpoints.configs import read_config, text_name, text_part
from swarm_core.checkpoints.files import Extent, Files, FolderFiles
from swarm_core.checkpoints.hub import HubFiles
from swarm_core.checkpoints.pickles import ConvertedFiles
from swarm_core.errors import SwarmgateError, first_line
from swarm_core.formats import fp8
from swarm_core.progress import Progress, unreported

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, fp8.FORMAT: fp8.STORED_AS}
SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
MAX_HEADER_BYTES = 100 << 20
SAMPLE_BYTES = 1024


@dataclass(frozen=True)
class StoredTensor:
    format: str
    shape: tuple[int, ...]
    extent: Extent
    scales: "StoredTensor | None" = None  # Of 8-bit floats.

    @property
    def extents(self) -> list[Extent]:
        return [self.extent, self.scales.extent] if self.scales else [self.extent]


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
) -> "Checkpoint":
    return Checkpoint(open_files(model, revision, disk_limit), allow_pickle)


class Checkpoint:
    def __init__(self, files: Files, allow_pickle: bool = False) -> None:
        self.files, self.name = files, files.name
        path = files.document("config.json")
        if path is None:
            raise SwarmgateError(f"{self.name} has no config.json. Name a model in transformers' format.")
        self._raw_config = raw = read_json(path)
        quantization = raw.get("quantization_config") or raw.get("quantization")
        try:
            self._fp8_block = fp8.block_of(quantization) if quantization else None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise self._quantized(first_line(error)) from error
        self.whole_config = read_config(path, str(raw.get("model_type")), self.name)
        self.config = text_part(self.whole_config)
        self.block_count: int = self.config.num_hidden_layers
        self.is_pickled = allow_pickle and not self._files_of(SAFETENSORS)
        if self.is_pickled:
            self.files = ConvertedFiles(files)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        prefixes = [Extent(name, 0, 8) for name in self._weight_files()]
        sizes = [int.from_bytes(prefix, "little") for prefix in self._bytes(prefixes)]
        try:
            if not all(0 < size <= MAX_HEADER_BYTES for size in sizes):
                raise ValueError("no safetensors header")
            headers = [Extent(prefix.file, 8, 8 + size) for prefix, size in zip(prefixes, sizes, strict=True)]
            found = {
                name if self.config is self.whole_config else text_name(name): _stored(header, entry)
                for header, text in zip(headers, self._bytes(headers), strict=True)
                for name, entry in json.loads(text).items()
                if name != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SwarmgateError(
                f"The weights of {self.name} are damaged ({first_line(error)}). Download them again; "
                "in a git clone, run: git lfs pull"
            ) from error
        for name in [name for name, tensor in found.items() if tensor.format == fp8.FORMAT]:
            scales = (found.pop(name + suffix) for suffix in fp8.SCALE_SUFFIXES if name + suffix in found)
            found[name] = replace(found[name], scales=next(scales, None))
        return found

    @cached_property
    def dtype(self) -> torch.dtype:
        """The format of the largest tensor. A pickle's config is believed, so nothing large is fetched for this."""
        if self.is_pickled:
            return self.whole_config.dtype if isinstance(self.whole_config.dtype, torch.dtype) else torch.float32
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
        """As `read` gives it."""
        stored = self.tensors[name]
        scaled = stored.scales and stored.scales.format in DTYPES
        if stored.format not in DTYPES or (stored.format == fp8.FORMAT and not scaled):
            raise self._quantized(f"{name} is {stored.format}")
        return fp8.WIDENED if scaled else DTYPES[stored.format]

    def fetch(self, names: Iterable[str], progress: Progress) -> None:
        self.files.fetch([extent for name in names for extent in self.tensors[name].extents], progress)

    def is_here(self, name: str) -> bool:
        return all(self.files.locate(extent)[0].exists() for extent in self.tensors[name].extents)

    def read(self, name: str, rows: range | None = None) -> torch.Tensor:
        """A fetched tensor, or some rows of a matrix."""
        stored = self.tensors[name]
        self.dtype_of(name)  # Refuses what can't be read.
        tensor = self._read(stored, rows)
        if stored.scales is None:
            return tensor
        try:
            outputs = stored.shape[-2]
            return fp8.widen(tensor, self._read(stored.scales), self._fp8_block, rows or range(outputs), outputs)
        except (ValueError, IndexError, RuntimeError) as error:
            raise self._quantized(f"{name}: {first_line(error)}") from error

    def _read(self, stored: StoredTensor, rows: range | None = None) -> torch.Tensor:
        dtype = DTYPES[stored.format]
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
        if names := self._files_of(PICKLE if self.is_pickled else SAFETENSORS):
            return names
        if self._files_of(PICKLE):
            raise SwarmgateError(
                f"{self.name} has no safetensors weights, only {PICKLE}, which is a pickle. "
                "If you trust its source, give --allow-pickle."
            )
        raise SwarmgateError(f"{self.name} has no safetensors weights. Use a copy of the model that has them.")

    def _files_of(self, single: str) -> list[str]:
        if self.files.has_weights(single):
            return [single]
        index = self.files.document(f"{single}.index.json")
        if index is None:
            return []
        names = sorted({str(name) for name in read_json(index).get("weight_map", {}).values()})
        if not names or any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in names):
            raise SwarmgateError(f"{index.name} of {self.name} must name files inside the model's folder.")
        return names

    def _quantized(self, how: str) -> SwarmgateError:
        return SwarmgateError(
            f"{self.name} is already quantized ({how}), which Swarmgate can't read. "
            "Use its original in bfloat16, float16, float32 or FP8."
        )


def read_json(path: Path) -> dict[str, Any]:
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
