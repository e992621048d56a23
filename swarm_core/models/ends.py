"""The parts of a model around its blocks: token ids to activations, and activations to logits."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from swarm_core.checkpoints.checkpoint import Checkpoint
from swarm_core.kernels.quantizing import head_quant, rounded
from swarm_core.kernels.team import Team
from swarm_core.models.packed import load_packed
from swarm_core.models.skeleton import Leave, Skeleton, assign, context_length
from swarm_core.models.weights import Weights
from swarm_core.packing.panels import Multiplier
from swarm_core.progress import Progress, unreported
from swarm_core.settings import Quant

# Their ends are a table, a norm and a matrix. Going round their `forward` saves 2 ms a token.
PLAIN = ("llama", "mistral", "qwen2", "qwen3")


class SoftToken(int):
    """An embedding in a token's place. Equal embeddings get one negative number, so the pool can match them."""

    embedding: Tensor

    @classmethod
    def of(cls, embedding: Tensor) -> "SoftToken":
        own = embedding.detach().to("cpu", torch.float32, copy=True)
        token = cls(-1 - int.from_bytes(hashlib.blake2b(own.numpy().tobytes(), digest_size=16).digest()))
        token.embedding = own
        return token


class Ends:
    """For one thread at a time, but for `embed` of plain tokens where `is_plain`."""

    def __init__(
        self, checkpoint: Checkpoint, team: Team, progress: Progress = unreported, quant: Quant = "none"
    ) -> None:
        self._skeleton = skeleton = Skeleton(checkpoint.config)
        self.checkpoint, self.model = checkpoint, skeleton.model
        self.context = context_length(checkpoint.config)
        self.width: int = checkpoint.config.hidden_size
        del skeleton.layers[1:]  # One layer is enough to stand for all of them.

        embedding: Any = self.model.get_input_embeddings()
        table = skeleton.table_name
        weights = Weights(checkpoint, skeleton, skeleton.end_names, progress)
        names = [name for name in skeleton.end_names if name != table]
        self.is_plain = checkpoint.config.model_type in PLAIN
        passes = 1 if self.is_plain else 2  # As for layers that torch computes.
        load_packed(skeleton, weights, names, lambda stack: Multiplier(rounded(stack, head_quant(quant)), team, passes))
        self._rows, self.whole_table = weights.table(table), partial(weights.whole_table, table)
        self.vocabulary = skeleton.shapes[table][0]
        if self.is_plain:
            self._norm = self.model.get_parameter("model.norm.weight").numpy()
            self._epsilon, self._head = (
                np.float32(checkpoint.config.rms_norm_eps),
                self.model.get_submodule("lm_head").forward,
            )
        embedding.padding_idx = None
        embedding.register_forward_pre_hook(self._look_up)

    def embed(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        """The first block's input, [tokens, width]."""
        if not tokens:
            return torch.empty(0, self.width)
        if self.is_plain and min(tokens) >= 0:
            return torch.from_numpy(self._rows(np.array(tokens)))

        def leave(index: int, hidden: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
            raise Leave(hidden)

        if min(tokens) >= 0:
            return self._skeleton.run(self._skeleton.base, torch.tensor(tokens), torch.tensor(positions), leave)
        usual = self.look_up(torch.tensor([max(token, 0) for token in tokens]))
        given = torch.stack([getattr(token, "embedding", row) for token, row in zip(tokens, usual, strict=True)])
        with torch.inference_mode():
            inputs = {"inputs_embeds": given[None], "position_ids": torch.tensor([positions])}
            return self._skeleton.call(self._skeleton.base, leave, **inputs)[0]

    def look_up(self, tokens: Tensor) -> Tensor:
        """What the model takes as `inputs_embeds`."""
        return cast(Tensor, self.model.get_input_embeddings()(tokens))

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], from the last block's output."""
        if not self.is_plain:
            return self._finish(self.model, hidden)
        rows = hidden.numpy()
        scales = np.sqrt(np.square(rows).sum(1, keepdims=True) / np.float32(self.width) + self._epsilon)
        return cast(Tensor, self._head(torch.from_numpy(rows / scales * self._norm)))

    def final_states(self, hidden: Tensor) -> Tensor:
        """What the head is given: the last block's output after the final norm."""
        return self._finish(self._skeleton.base, hidden)

    def _finish(self, module: nn.Module, hidden: Tensor) -> Tensor:
        unused = torch.zeros(len(hidden), dtype=torch.long)
        return self._skeleton.run(module, unused, unused, lambda *_: hidden[None])

    def _look_up(self, embedding: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        """Hand the module a float32 table of just the rows in use. It may scale them, in its table's format."""
        tokens = inputs[0]
        assign(embedding, "weight", torch.from_numpy(self._rows(tokens.flatten().numpy())))
        return (torch.arange(tokens.numel()).view_as(tokens),)
