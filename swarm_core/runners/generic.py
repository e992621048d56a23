"""Most transformers decoders on any device: the model's own layers, with all sessions packed in one row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from swarm_core.checkpoints.checkpoint import Checkpoint
from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.models.adapters import Adapter
from swarm_core.progress import Progress, unreported
from swarm_core.runners import paged_attention
from swarm_core.runners.interface import Hardware, PageStore, Segment
from swarm_core.runners.layers import Layers
from swarm_core.runners.paged_attention import Attention, Options, PagedAttention, attending_with


class GenericRunner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        span: range,
        hardware: Hardware,
        progress: Progress = unreported,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.span, self._hardware = span, hardware
        self._layers = Layers(checkpoint, span, hardware, progress, adapters, paged_attention.NAME)
        shapes = self._cached_shapes(checkpoint.config.hidden_size)
        sizes = [PAGE_TOKENS * shape.numel() for pair in shapes.values() for shape in pair]
        self.store = PageStore(sum(sizes), checkpoint.config.hidden_size, hardware)
        parts = iter(self.store.tensor.split(sizes, dim=1))  # type: ignore[no-untyped-call]
        self._cache = {
            layer: (next(parts).unflatten(1, (PAGE_TOKENS, *key)), next(parts).unflatten(1, (PAGE_TOKENS, *value)))
            for layer, (key, value) in shapes.items()
        }

    def progress(self) -> int:
        return self._layers.finished

    def run(self, hidden: Tensor, segments: Sequence[Segment], blocks: range) -> Tensor:
        if not len(hidden):
            return hidden
        attention = PagedAttention(self._cache, segments, self._hardware.device)
        entering = hidden.to(self._hardware.device, self._hardware.dtype)
        with self._layers.lora.applied_to(segments):
            return self._forward(entering, attention.positions, blocks, attention).to("cpu", torch.float32)

    def _forward(self, hidden: Tensor, positions: Tensor, blocks: range, attention: Attention) -> Tensor:
        with attending_with(attention):
            return self._layers.run(hidden, positions, blocks)

    def _cached_shapes(self, width: int) -> dict[int, tuple[torch.Size, torch.Size]]:
        """Each layer's key and value for one token. Configs don't say it reliably, so ask the layers."""
        shapes = {}

        def note(layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            shapes[layer] = (key.shape[1:], value.shape[1:])
            return query.new_zeros(*query.shape[:2], value.shape[2])

        position = torch.zeros(1, dtype=torch.long, device=self._hardware.device)
        self._forward(position.new_ones(1, width, dtype=self._hardware.dtype), position, self.span, note)
        if list(shapes) != list(self.span):
            raise ValueError("some of its layers don't use transformers' attention interface")
        return shapes
