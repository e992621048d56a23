"""Choose the device and the runner for a span, and load it."""

import torch

from swarm_core.errors import SwarmgateError, first_line
from swarm_core.kernels.team import Team
from swarm_core.models.checkpoint import Checkpoint
from swarm_core.progress import Progress
from swarm_core.runners import fused
from swarm_core.runners.check import check_architecture
from swarm_core.runners.generic import GenericRunner
from swarm_core.runners.interface import Hardware, Runner


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # torch asserts, imports or raises, by backend.
        raise SwarmgateError(
            f"The device {name!r} can't be used here ({first_line(error)[:80]}). "
            "Give --device cpu, mps or cuda:N, or leave it out."
        ) from error
    return device


def load_runner(
    checkpoint: Checkpoint, span: range, device: torch.device, threads: int, cache_bytes: int, progress: Progress
) -> Runner:
    on_cpu = device.type == "cpu"
    hardware = Hardware(device, torch.float32 if on_cpu else checkpoint.dtype, Team(threads), cache_bytes)
    runner_type = fused.FusedRunner if on_cpu and fused.fits(checkpoint.config) else GenericRunner
    # The fused runner uses torch only to copy, and idle torch threads would spin on the team's cores.
    torch.set_num_threads(1 if runner_type is fused.FusedRunner else threads)
    progress("compiling and checking", 0, 0)
    check_architecture(runner_type, checkpoint, hardware)
    return runner_type(checkpoint, span, hardware, progress)
