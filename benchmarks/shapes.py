"""Llama-shaped checkpoints with random weights, written one tensor at a time."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig


def write_random(folder: Path, **sizes: int) -> Path:
    config = LlamaConfig(max_position_embeddings=8192, dtype="bfloat16", eos_token_id=None, **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: value.shape for name, value in AutoModelForCausalLM.from_config(config).state_dict().items()}
    torch.manual_seed(0)
    noise = (torch.randn((1 << 24) + 1) * 0.02).bfloat16()
    for name, shape in shapes.items():
        values = noise.roll(len(name) * 7919).repeat(-(-shape.numel() // len(noise)))[: shape.numel()]
        tensor = values.view(shape) if len(shape) > 1 else torch.ones(shape, dtype=torch.bfloat16)
        save_file({name: tensor}, folder / f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
