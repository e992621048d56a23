"""A skeleton with a span's weights in it, in the form that suits the hardware."""

from functools import partial

import torch

from swarm_core.models import nf4
from swarm_core.models.checkpoint import Checkpoint
from swarm_core.models.matrices import Codes, Matrices, Panels, Shape
from swarm_core.models.packed import load_packed
from swarm_core.models.skeleton import Skeleton, assign
from swarm_core.models.weights import Weights
from swarm_core.progress import Progress
from swarm_core.runners.interface import Hardware


def precision(hardware: Hardware) -> str:
    """Servers that share this name give the same tokens, or nearly."""
    if hardware.quant == "int4" and nf4.works_on(hardware.device, hardware.dtype):
        return "nf4"
    return str(hardware.dtype if hardware.quant == "none" else hardware.quant).removeprefix("torch.")


def load_layers(
    checkpoint: Checkpoint, span: range, hardware: Hardware, attention: str, progress: Progress
) -> Skeleton:
    # transformers' default multiplies for all experts in one call, where the device can.
    experts = None if hardware.device.type == "cuda" and hardware.quant == "none" else "eager"
    skeleton = Skeleton(checkpoint.config, attention, hardware.device, hardware.dtype, experts)
    names = skeleton.names_in(span)
    weights = Weights(checkpoint, skeleton, names, progress)
    if hardware.has_our_kernels or hardware.quant != "none":
        load_packed(skeleton, weights, names, partial(_new_matrices, hardware))
    else:
        for name in names:
            assign(skeleton.model, name, weights.read(name).to(hardware.device, hardware.dtype))
    return skeleton


def _new_matrices(hardware: Hardware, shape: Shape, stored_as: torch.dtype) -> Matrices:
    if hardware.has_our_kernels:
        return Panels(shape, stored_as if hardware.quant == "none" else hardware.quant, hardware.team)
    if precision(hardware) == "nf4" and shape[2] % nf4.GROUP == 0:
        return nf4.NormalFloats(shape, hardware.device, hardware.dtype)
    return Codes(shape, hardware.quant, hardware.device, hardware.dtype)
