"""Put weights into a skeleton for the CPU: matrices at their checkpoint's width, the small rest as float32."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from swarm_core.kernels.matmul import compile_multiply, empty_panels, multiply, pack_rows
from swarm_core.kernels.team import Team
from swarm_core.models.internals import gate_experts
from swarm_core.models.skeleton import Skeleton, assign
from swarm_core.models.weights import Weights

EXPERT_MATRICES = ("gate_up_proj", "down_proj")


class _Matrices:
    """One matrix, or one for each expert."""

    def __init__(self, team: Team, count: int, outputs: int, depth: int, dtype: torch.dtype) -> None:
        compile_multiply(dtype)
        self.panels = empty_panels(count, outputs, depth, dtype)
        self._team, self._outputs = team, outputs

    @classmethod
    def of(cls, team: Team, weights: Tensor) -> "_Matrices":
        count, outputs, depth = weights.shape
        matrices = cls(team, count, outputs, depth, weights.dtype)
        for panels, weight in zip(matrices.panels, weights, strict=True):
            pack_rows(panels, 0, weight)
        return matrices

    def apply(self, x: Tensor, bias: Tensor | None, index: int = 0) -> Tensor:
        result = multiply(self._team, x, self.panels[index], self._outputs)
        return result.contiguous() if bias is None else result + bias


def load_packed(skeleton: Skeleton, weights: Weights, names: Iterable[str], team: Team) -> None:
    """Modules keep their place and their attributes; those with a packed matrix get a new `forward`."""
    for name in names:
        path, _, leaf = name.rpartition(".")
        module = skeleton.model.get_submodule(path)
        if leaf == "weight" and _is_plain_linear(module):
            outputs, depth = skeleton.shapes[name]
            matrices = _Matrices(team, 1, outputs, depth, weights.dtype(name))
            weights.pack(name, matrices.panels[0], weights.dtype(name))
            _redirect_linear(module, matrices)
        elif leaf == "weight" and isinstance(module, Conv1D):
            _redirect_linear(module, _Matrices.of(team, weights.read(name).T[None]))
        elif leaf in EXPERT_MATRICES and getattr(module, "has_gate", False):
            if leaf == EXPERT_MATRICES[0]:
                stacks = (weights.read(f"{path}.{matrix}") for matrix in EXPERT_MATRICES)
                _redirect_experts(module, *(_Matrices.of(team, s.mT if module.is_transposed else s) for s in stacks))
        else:
            assign(skeleton.model, name, weights.read(name).float())


def _is_plain_linear(module: nn.Module) -> bool:
    """Other subclasses of Linear, such as routers, do more than multiply."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear"


def _redirect_linear(module: Any, matrices: _Matrices) -> None:
    module.forward = lambda x: matrices.apply(x, module.bias)


def _redirect_experts(module: Any, gate_up: _Matrices, down: _Matrices) -> None:
    def forward(hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:  # [tokens, width], and [tokens, k] twice
        result = torch.zeros_like(hidden)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            biases = (
                (module.gate_up_proj_bias[expert], module.down_proj_bias[expert]) if module.has_bias else (None, None)
            )
            inner = gate_experts(module, gate_up.apply(hidden[rows], biases[0], expert))
            result.index_add_(0, rows, down.apply(inner, biases[1], expert) * shares[rows, ranks, None])
        return result

    module.forward = forward
