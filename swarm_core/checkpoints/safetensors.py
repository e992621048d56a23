"""A checkpoint in transformers' own layout: config.json, and safetensors files."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np
import torch

from swarm_core.checkpoints.checkpoint import Checkpoint
from swarm_core.checkpoints.configs import read_config, text_name
from swarm_core.checkpoints.files import Extent, Files, read_bytes, read_json
from swarm_core.checkpoints.pickles import ConvertedFiles
from swarm_core.checkpoints.tensors import Listed, Part, Stored, Unreadable
from swarm_core.errors import SwarmgateError, first_line
from swarm_core.formats import fp8
from swarm_core.formats.format import PLAIN
from swarm_core.formats.quantized import BFLOAT16, E4M3

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"
MAX_HEADER_BYTES = 100 << 20
TYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{"F16": np.dtype("<f2"), "F32": np.dtype("<f4"), "BF16": BFLOAT16},
    **{"F8_E4M3": E4M3, "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu)},
}
FP8_SCALES = ("_scale_inv", "_scale")  # Both multiply, whatever the name says.


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, files: Files, allow_pickle: bool = False) -> None:
        self.files, self.name = files, files.name
        path = files.document("config.json")
        if path is None:
            raise SwarmgateError(f"{self.name} has no config.json. Name a model in transformers' format.")
        self._raw_config = raw = read_json(path)
        quantization = raw.get("quantization_config") or raw.get("quantization")
        try:
            self._fp8_block = _fp8_block(quantization) if quantization else None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise self.unreadable(first_line(error)) from error
        super().__init__(files, read_config(path, str(raw.get("model_type")), self.name))
        self.is_pickled = allow_pickle and not self._files_of(SAFETENSORS)
        if self.is_pickled:
            self.files = ConvertedFiles(files)
            # Its config is believed, so that nothing large is fetched for this.
            self.dtype = self.whole_config.dtype if isinstance(self.whole_config.dtype, torch.dtype) else torch.float32

    def _list_tensors(self) -> dict[str, Listed]:
        return dict(self._stored)

    def _identity(self) -> tuple[object, Mapping[str, Stored | Unreadable]]:
        ignored = ("transformers_version", "_name_or_path")
        return {key: value for key, value in self._raw_config.items() if key not in ignored}, self._stored

    @cached_property
    def _stored(self) -> dict[str, Stored | Unreadable]:
        entries = self._entries()
        found: dict[str, Stored | Unreadable] = {
            name: Stored(PLAIN[kind], part.shape, {"weight": part})
            if kind in PLAIN
            else Unreadable(kind, part.shape, part.extent)
            for name, (kind, part) in entries.items()
        }
        for name, (kind, part) in entries.items():
            if kind == fp8.NAME and (scales := next((name + s for s in FP8_SCALES if name + s in found), None)):
                del found[scales]
                if entries[scales][0] not in TYPES:
                    continue
                try:
                    weights = fp8.fp8_format(part.shape, entries[scales][1].shape, self._fp8_block)
                except ValueError as error:
                    raise self.unreadable(f"{name}: {error}") from error
                found[name] = Stored(weights, part.shape, {"weight": part, "scales": entries[scales][1]})
        return found

    def _entries(self) -> dict[str, tuple[str, Part]]:
        """Return what the headers list, each with the name of its type."""
        prefixes = [Extent(name, 0, 8) for name in self._weight_files()]
        sizes = [int.from_bytes(prefix, "little") for prefix in read_bytes(self.files, prefixes)]
        try:
            if not all(0 < size <= MAX_HEADER_BYTES for size in sizes):
                raise ValueError("no safetensors header")
            headers = [Extent(prefix.file, 8, 8 + size) for prefix, size in zip(prefixes, sizes, strict=True)]
            return {
                name if self.config is self.whole_config else text_name(name): (entry["dtype"], _part(header, entry))
                for header, text in zip(headers, read_bytes(self.files, headers), strict=True)
                for name, entry in json.loads(text).items()
                if name != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SwarmgateError(
                f"The weights of {self.name} are damaged ({first_line(error)}). Download them again; "
                "in a git clone, run: git lfs pull"
            ) from error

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


def _part(header: Extent, entry: dict[str, Any]) -> Part:
    start, stop = entry["data_offsets"]
    dtype = TYPES.get(entry["dtype"], np.dtype("V0"))
    part = Part(dtype, tuple(entry["shape"]), Extent(header.file, header.stop + start, header.stop + stop))
    if dtype.itemsize and math.prod(part.shape) * dtype.itemsize != part.extent.size:
        raise ValueError("a tensor's shape does not match its size")
    return part


def _fp8_block(settings: Any) -> fp8.Block:
    """From a `quantization_config`. Raises ValueError, with the method's name, for one that is not FP8."""
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method in ("fp8", "fbgemm_fp8"):
        return _block(settings.get("weight_block_size"))
    if method == "compressed-tensors" and settings.get("format") in ("float-quantized", "naive-quantized"):
        schemes = [group.get("weights") or {} for group in settings.get("config_groups", {}).values()]
        blocks = {_block(scheme.get("block_structure")) for scheme in schemes}
        is_plain = len(blocks) == 1 and not settings.get("transform_config")
        if is_plain and all((scheme.get("type"), scheme.get("num_bits")) == ("float", 8) for scheme in schemes):
            return blocks.pop()
    raise ValueError(method or "unknown method")


def _block(given: Any) -> fp8.Block:
    return (int(given[0]), int(given[1])) if given else None
