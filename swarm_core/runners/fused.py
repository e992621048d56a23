"""The Llama shape on a CPU: a whole span in one call of compiled code."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from swarm_core.checkpoints.checkpoint import Checkpoint
from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.kernels.compiling import Array, compile_lock
from swarm_core.kernels.llama import Cache, Layers, Rows, Scratch, board_rows, run_layers
from swarm_core.kernels.matmul import MATRIX, padded, room_for_inputs
from swarm_core.kernels.memory import weight_array
from swarm_core.kernels.quantizing import rounded
from swarm_core.kernels.vectors import PANEL
from swarm_core.models.skeleton import Skeleton, context_length, sliding_window
from swarm_core.models.weights import Weights
from swarm_core.packing.panels import Panels, bytes_for
from swarm_core.progress import Progress, unreported
from swarm_core.runners.interface import Hardware, PageStore, Segment
from swarm_core.settings import Quant

RUN_ROWS = 24  # Query rows that attend together: enough to reuse each key, few enough for their scores to stay cached.
QKV = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
MATRICES = [QKV, ["self_attn.o_proj"], ["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]


def fits(config: PreTrainedConfig) -> bool:
    return (
        config.model_type in ("llama", "mistral", "qwen2", "qwen3")
        and config.hidden_act == "silu"
        # These put a bias on products that add straight into the residual.
        and not getattr(config, "attention_bias", False)
        and not getattr(config, "mlp_bias", False)
    )


def _depths(config: PreTrainedConfig) -> tuple[int, int, int]:
    """The widths of the inputs to the projections, the attention's output, and the MLP's last product."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.hidden_size, config.num_attention_heads * head_dim, config.intermediate_size


class FusedRunner:
    def __init__(self, checkpoint: Checkpoint, span: range, hardware: Hardware, progress: Progress = unreported):
        self.span, self._team, self._depths = span, hardware.team, _depths(checkpoint.config)
        skeleton = Skeleton(checkpoint.config)
        loader = _Loader(checkpoint, skeleton, span, hardware.quant, progress)
        self._layers = layers = loader.layers()
        self._panels = loader.panels  # The layers have only their addresses.
        self._room = np.max(
            [room_for_inputs(matrices) for matrices in (layers.qkv, layers.output, layers.gate_up, layers.down)], 0
        )
        rotary = skeleton.model.get_submodule("model.rotary_emb")
        self._frequencies = rotary.get_buffer("inv_freq").numpy()
        self._rope_scale = np.float32(getattr(rotary, "attention_scaling", 1))
        self._run_tokens = max(1, RUN_ROWS * layers.kv_heads // layers.heads)

        key_shape = (len(span), layers.kv_heads, PAGE_TOKENS // PANEL, layers.head_dim, PANEL)
        value_shape = (len(span), layers.kv_heads, padded(layers.head_dim) // PANEL, PAGE_TOKENS, PANEL)
        self.store = PageStore(math.prod(key_shape) + math.prod(value_shape), checkpoint.config.hidden_size, hardware)
        keys, values = np.split(self.store.tensor.numpy(), [math.prod(key_shape)], axis=1)
        self._cache = Cache(*map(_by_head, (keys.reshape(-1, *key_shape), values.reshape(-1, *value_shape))))
        with compile_lock():
            self.run(torch.zeros(1, checkpoint.config.hidden_size), [Segment(0, 1, [0])], span[:1])
        self.store.release([0])

    def progress(self) -> int:
        return self._team.tasks_finished

    def run(self, hidden: Tensor, segments: Sequence[Segment], blocks: range) -> Tensor:
        count, width = hidden.shape
        if not count:
            return hidden
        state = np.zeros((count, padded(width)), np.float32)
        state[:, :width] = hidden.numpy()
        rows = self._rows(segments)
        first, end = blocks.start - self.span.start, blocks.stop - self.span.start
        arguments = (first, end, state, self._layers, self._cache, rows, self._scratch(count, rows.pages.shape[1]))
        self._team.run(run_layers, *arguments, phases=board_rows(len(blocks), self._team.size), members=self._team.size)
        return torch.from_numpy(state[:, :width])

    def _rows(self, segments: Sequence[Segment]) -> Rows:
        pages = np.zeros((len(segments), max(len(segment.pages) for segment in segments)), np.int64)
        positions: list[int] = []
        sessions: list[int] = []
        runs: list[int] = []
        for index, segment in enumerate(segments):
            if len(segment.pages) * PAGE_TOKENS < segment.end:  # The kernel checks no bounds.
                raise ValueError("a segment has too few pages")
            pages[index, : len(segment.pages)] = segment.pages
            runs += range(len(positions), len(positions) + segment.size, self._run_tokens)
            positions += range(segment.start, segment.end)
            sessions += [index] * segment.size
        angles = np.array(positions, np.float32)[:, None] * self._frequencies
        cos, sin = np.cos(angles) * self._rope_scale, np.sin(angles) * self._rope_scale
        return Rows(np.array(positions), np.array(sessions), pages, cos, sin, np.array([*runs, len(positions)]))

    def _scratch(self, count: int, pages: int) -> Scratch:
        layers = self._layers
        run_rows = min(count, self._run_tokens) * layers.heads // layers.kv_heads
        width, attended, inner = self._depths
        qkv = 2 * layers.value_column - layers.key_column
        per_token = [(count, size) for size in (width, qkv, attended, 2 * padded(inner), inner)]
        sizes = (layers.head_dim, pages * PAGE_TOKENS, padded(layers.head_dim))
        floats = [
            np.empty(shape, np.float32) for shape in per_token + [(self._team.size, run_rows, size) for size in sizes]
        ]
        return Scratch(np.empty((self._room[0], count, self._room[1]), np.uint8), *floats)


def _by_head(pages: Array) -> Array:
    """[pages, layers, heads, ...] seen as [layers, heads, pages, ...]."""
    return np.moveaxis(pages, 0, 2)


class _Loader:
    def __init__(
        self, checkpoint: Checkpoint, skeleton: Skeleton, span: range, quant: Quant, progress: Progress
    ) -> None:
        self._config, self._shapes, self._span = checkpoint.config, skeleton.shapes, span
        self._prefixes = [f"{skeleton.prefix}.{block}." for block in span]
        self._weights = Weights(checkpoint, skeleton, skeleton.names_in(span), progress)
        names = [f"{prefix}{part}.weight" for prefix in self._prefixes for parts in MATRICES for part in parts]
        stacks = {name: rounded(self._weights.stack(name), quant) for name in names}
        # One region in the order of use, since only large ones get huge pages.
        ends = list(accumulate(map(bytes_for, stacks.values())))
        places = np.split(weight_array(ends[-1]), ends[:-1])
        self.panels = {name: Panels(stacks.pop(name), place) for name, place in zip(names, places, strict=True)}

    def layers(self) -> Layers:
        config = self._config
        _, key_column, value_column, _ = self._columns(QKV)
        only_window = config.sliding_window if config.model_type == "mistral" else None
        windows = [sliding_window(config, block, only_window) or context_length(config) for block in self._span]
        qkv, output, gate_up, down = map(self._matrices, MATRICES)
        return Layers(
            qkv=qkv,
            output=output,
            gate_up=gate_up,
            down=down,
            qkv_bias=np.hstack([self._vectors(f"{part}.bias", pad=True) for part in QKV]),
            attention_norm=self._vectors("input_layernorm.weight"),
            mlp_norm=self._vectors("post_attention_layernorm.weight"),
            query_norm=self._vectors("self_attn.q_norm.weight"),
            key_norm=self._vectors("self_attn.k_norm.weight"),
            windows=np.array(windows),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=self._shape(QKV[0])[0] // config.num_attention_heads,
            key_column=key_column,
            value_column=value_column,
            epsilon=np.float32(config.rms_norm_eps),
        )

    def _shape(self, part: str) -> tuple[int, ...]:
        return self._shapes[f"{self._prefixes[0]}{part}.weight"]

    def _columns(self, parts: list[str]) -> list[int]:
        """Where each part starts in the joined matrix, and where the last ends."""
        return list(accumulate((padded(self._shape(part)[0]) for part in parts), initial=0))

    def _matrices(self, parts: list[str]) -> Array:
        by_layer = [[self.panels[f"{prefix}{part}.weight"].matrices for part in parts] for prefix in self._prefixes]
        return np.array(by_layer, MATRIX)[..., 0].copy()

    def _vectors(self, name: str, pad: bool = False) -> Array:
        if self._prefixes[0] + name not in self._shapes:
            return np.zeros((len(self._span), 0), np.float32)
        stack = torch.stack([self._weights.read(prefix + name).float() for prefix in self._prefixes]).numpy()
        return np.pad(stack, [(0, 0), (0, -stack.shape[1] % PANEL)]) if pad else stack
