"""Put weights into a skeleton: matrices in a form of their own, and the small rest as plain tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from swarm_core.models.internals import gate_experts
from swarm_core.models.skeleton import Skeleton, assign
from swarm_core.models.weights import Source
from swarm_core.packing.matrices import Matrices, Shape

EXPERT_MATRICES = ("gate_up_proj", "down_proj")
NewMatrices = Callable[[Shape, torch.dtype], Matrices]  # Given the checkpoint's format.


def load_packed(skeleton: Skeleton, weights: Source, names: Iterable[str], new: NewMatrices) -> None:
    """Modules keep their place and their attributes; those with a packed matrix get a new `forward`."""

    def whole(stack: Tensor) -> Matrices:
        matrices = new((len(stack), stack.shape[1], stack.shape[2]), stack.dtype)
        for index, weight in enumerate(stack):
            matrices.write(index, 0, weight)
        return matrices

    for name in names:
        path, _, leaf = name.rpartition(".")
        module = skeleton.model.get_submodule(path)
        if leaf == "weight" and is_plain_linear(module):
            outputs, depth = weights.shape(name)
            matrices = new((1, outputs, depth), weights.dtype(name))
            for first_output, rows in weights.chunks(name):
                matrices.write(0, first_output, rows)
            _redirect_linear(module, matrices)
        elif leaf == "weight" and isinstance(module, Conv1D):
            _redirect_linear(module, whole(weights.read(name).T[None]))
        elif leaf in EXPERT_MATRICES and getattr(module, "has_gate", False):
            if leaf == EXPERT_MATRICES[0]:
                stacks = (weights.read(f"{path}.{matrix}") for matrix in EXPERT_MATRICES)
                _redirect_experts(module, *(whole(stack.mT if module.is_transposed else stack) for stack in stacks))
        else:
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
