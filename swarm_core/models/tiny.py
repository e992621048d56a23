"""A tiny model with random weights that takes the same code paths as a real one."""

import copy
import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedConfig, PreTrainedModel

HEADS, HEAD_DIM = 4, 16
WINDOW = 7
MAX_PARAMETERS = 30_000_000
SIZES = {
    ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim"): HEADS * HEAD_DIM,
    ("num_attention_heads", "n_head"): HEADS,
    ("head_dim", "v_head_dim", "qk_nope_head_dim", "kv_lora_rank", "q_lora_rank"): HEAD_DIM,
    ("qk_rope_head_dim", "rotary_dim"): HEAD_DIM // 2,
    ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "shared_expert_intermediate_size"): 48,
    ("moe_intermediate_size",): 24,
    ("num_experts", "num_local_experts", "n_routed_experts"): 4,
    ("num_experts_per_tok", "n_group"): 2,
    ("topk_group",): 1,
    ("sliding_window", "window_size", "attention_chunk_size"): WINDOW,
    ("vocab_size",): 128,
}


def tiny_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Every layer and every switch is kept. Only sizes change."""
    values = config.to_dict()
    for name in ("num_key_value_heads", "num_kv_heads"):
        if values.get(name):
            values[name] = HEADS if values[name] == config.num_attention_heads else min(values[name], 2)
    for names, size in SIZES.items():
        values.update({name: size for name in names if values.get(name)})
    if "qk_rope_head_dim" in values:  # DeepSeek derives these two.
        values = {name: value for name, value in values.items() if name not in ("head_dim", "qk_head_dim")}
    values.update({name: None for name in values if name.endswith("_token_id")})
    _shorten_factors(values.get("rope_parameters") or {})
    return type(config).from_dict(values)


def _shorten_factors(rope: dict[str, Any]) -> None:
    pairs = int(HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2
    rope.update({name: rope[name][:pairs] for name in ("short_factor", "long_factor") if name in rope})


def random_model(config: PreTrainedConfig, stored_as: torch.dtype) -> PreTrainedModel:
    """A float32 model whose weights fit `stored_as` exactly, and are large enough for any mistake to show."""

    def build() -> PreTrainedModel:
        options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, **options)  # type: ignore[no-untyped-call]
        return model

    with torch.device("meta"):
        if build().num_parameters() > MAX_PARAMETERS:
            raise ValueError("no small copy of it could be made")
    model, random = build(), torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            noise = torch.randn(weight.shape, generator=random)
            if weight.ndim > 1:
                noise /= math.sqrt(weight.shape[-1])
            else:
                noise = noise / 5 + name.endswith("weight")
            weight.copy_(noise.to(stored_as))
    model.requires_grad_(False).train(False)
    return model


def around(text: PreTrainedModel, whole: PreTrainedConfig) -> PreTrainedModel:
    """A multimodal model with this one as its text part. The other parts have no weights, and text needs none."""
    config = copy.deepcopy(whole)
    config.update({"text_config": text.config, "tie_word_embeddings": False})
    with torch.device("meta"):
        model: PreTrainedModel = AutoModelForMultimodalLM.from_config(config, attn_implementation="eager")  # type: ignore[no-untyped-call]
    decoder = next(module for module in text.children() if isinstance(module, PreTrainedModel))
    model.set_submodule(next(name for name, module in model.named_modules() if type(module) is type(decoder)), decoder)
    model.set_output_embeddings(text.get_output_embeddings())  # type: ignore[no-untyped-call]
    return model.train(False)
