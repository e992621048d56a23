"""How much memory a model's parts take, from its metadata alone."""

import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from swarm_core.checkpoints.checkpoint import Checkpoint
from swarm_core.kernels.quantizing import bytes_per_weight
from swarm_core.models.internals import recipes
from swarm_core.models.skeleton import Skeleton, context_length
from swarm_core.settings import Quant

RUNTIME_BYTES = 700 << 20  # Python, torch, the daemon, and a pass's working memory.
USEFUL_TOKENS = 8192
TOKENIZER_BYTES = 1024  # For each word of the vocabulary.


@dataclass(frozen=True)
class Sizes:
    block_tensors: list[list[str]]  # Stored names.
    block_bytes: list[int]  # As downloaded.
    ends_download: int
    ends_memory: int
    context: int
    block_cache: int  # Bytes for one token in one block.
    output_cache: int  # Bytes for one token's kept output.
    kept_share: float = 1  # Of a block's bytes, once it is quantized or widened.

    def token_bytes(self, blocks: int) -> int:
        return blocks * self.block_cache + self.output_cache

    def weight_bytes(self, blocks: int) -> int:
        return math.ceil(self.download_bytes(blocks) * self.kept_share)

    def download_bytes(self, blocks: int) -> int:
        """Of the heaviest span of this length, since a server may move to any."""
        return max(sum(self.block_bytes[at : at + blocks]) for at in range(len(self.block_bytes) - blocks + 1))

    def useful_cache(self, blocks: int) -> int:
        return min(self.context, USEFUL_TOKENS) * self.token_bytes(blocks)

    def blocks_that_fit(self, memory: int, cache: int | None = None, disk: float = math.inf) -> int:
        """Beside `cache` bytes, or else a useful cache."""
        return sum(
            self.weight_bytes(blocks) + (cache or self.useful_cache(blocks)) <= memory - RUNTIME_BYTES
            and self.download_bytes(blocks) <= disk
            for blocks in range(1, len(self.block_bytes) + 1)
        )

    def room_for_cache(self, memory: int, blocks: int) -> int:
        return memory - RUNTIME_BYTES - self.weight_bytes(blocks)


def ends_memory(checkpoint: Checkpoint, quant: Quant) -> int:
    """The head and the tokenizer. The embeddings stay on disk."""
    config, width = checkpoint.config, checkpoint.dtype.itemsize if quant == "none" else bytes_per_weight("int8")
    return int(config.vocab_size * (config.hidden_size * width + TOKENIZER_BYTES))


def cached_per_token(config: PreTrainedConfig) -> int:
    """Numbers in one block. A recurrent layer is counted as attention, which leaves room for its state."""
    heads = None if config.is_heterogeneous else getattr(config, "num_attention_heads", None)
    if not heads:
        return 2 * int(config.hidden_size)
    if hasattr(config, "qk_head_dim"):  # Latent attention is cached expanded.
        return int(heads * (config.qk_head_dim + config.v_head_dim))
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim)


def measure_sizes(checkpoint: Checkpoint, arithmetic: torch.dtype = torch.float32, quant: Quant = "none") -> Sizes:
    config, skeleton = checkpoint.config, Skeleton(checkpoint.config)
    known = recipes(skeleton.model, checkpoint.tensors)

    def sources(names: list[str]) -> list[str]:
        return sorted({source for name in names if name in known for source in known[name].sources})

    def total(stored: list[str]) -> int:
        return sum(checkpoint.tensors[name].extent.size for name in stored)

    blocks = [sources(skeleton.names_in(range(block, block + 1))) for block in range(checkpoint.block_count)]
    stored = [name for names in blocks for name in names]
    weights = sum(math.prod(checkpoint.tensors[name].shape) for name in stored)
    width = checkpoint.dtype.itemsize if quant == "none" else bytes_per_weight(quant)
    return Sizes(
        block_tensors=blocks,
        block_bytes=[total(names) for names in blocks],
        ends_download=total(sources(skeleton.end_names)),
        ends_memory=ends_memory(checkpoint, quant),
        context=context_length(config),
        block_cache=cached_per_token(config) * arithmetic.itemsize,
        output_cache=config.hidden_size * 4,
        kept_share=weights * width / max(1, total(stored)),
    )
