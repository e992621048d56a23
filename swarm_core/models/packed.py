"""Put weights into a skeleton: matrices in a form of their own, and the small rest as plain tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from swarm_core.formats.quantized import Form
from swarm_core.models.internals import gate_experts
from swarm_core.models.skeleton import Skeleton, assign
from swarm_core.models.weights import Source
from swarm_core.packing.matrices import Matrices, Pack, pack_by_layout

EXPERT_MATRICES = ("gate_up_proj", "down_proj")


def load_packed(skeleton: Skeleton, weights: Source, names: Iterable[str], pack: Pack, floats_too: bool = True) -> None:
    """Modules keep their place and their attributes; those with a packed matrix get a new `forward`.

    Without `floats_too`, only matrices that the checkpoint has quantized are packed.
    """
    packed: set[str] = set()
    for name in names:
        path, _, leaf = name.rpartition(".")
        module: Any = skeleton.model.get_submodule(path)
        if leaf == "weight" and (is_plain_linear(module) or isinstance(module, Conv1D)):
            stacks = {name: weights.stack(name, isinstance(module, Conv1D))}
        elif leaf == EXPERT_MATRICES[0] and getattr(module, "has_gate", False):
            stacks = {f"{path}.{one}": weights.stack(f"{path}.{one}", module.is_transposed) for one in EXPERT_MATRICES}
        else:
            stacks = {}
        if any(floats_too or isinstance(layout, Form) for stack in stacks.values() for layout in stack.layouts):
            redirect = _redirect_linear if leaf == "weight" else _redirect_experts
            redirect(module, *(pack_by_layout(stack, pack) for stack in stacks.values()))
            packed.update(stacks)
        elif name not in packed:
            assign(skeleton.model, name, skeleton.placed(weights.read(name)))


def is_plain_linear(module: nn.Module) -> bool:
    """Other subclasses of Linear, such as routers, do more than multiply."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear"


def _redirect_linear(module: Any, matrices: Matrices) -> None:
    module.forward = lambda x: matrices.apply(x, module.bias)


def _redirect_experts(module: Any, gate_up: Matrices, down: Matrices) -> None:
    def forward(hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:  # [tokens, width], and [tokens, k] twice
        result = torch.zeros_like(hidden)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            biases = (
                (module.gate_up_proj_bias[expert], module.down_proj_bias[expert]) if module.has_bias else (None, None)
            )
            inner = gate_experts(module, gate_up.apply(hidden[rows], biases[0], expert))
            result.index_add_(
                0, rows, down.apply(inner, biases[1], expert) * shares[rows, ranks, None].to(hidden.dtype)
            )
        return result

    module.forward = forward
