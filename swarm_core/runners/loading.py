"""Choose the device and the runner for a span, and load it."""

import time
from collections.abc import Callable

import torch

from swarm_core.errors import SwarmgateError, first_line
from swarm_core.models.checkpoint import Checkpoint
from swarm_core.progress import Progress
from swarm_core.runners import fused
from swarm_core.runners.check import check_architecture
from swarm_core.runners.generic import GenericRunner
from swarm_core.runners.interface import Hardware, Runner, Segment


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


def arithmetic(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else checkpoint.dtype


def choose_runner(
    checkpoint: Checkpoint, hardware: Hardware
) -> Callable[[Checkpoint, range, Hardware, Progress], Runner]:
    """Refuses an architecture that the runner would get wrong."""
    is_fused = hardware.device.type == "cpu" and fused.fits(checkpoint.config, hardware.quant)
    # The fused runner uses torch only to copy, and idle torch threads would spin on the team's cores.
    torch.set_num_threads(1 if is_fused else hardware.team.size)
    runner_type = fused.FusedRunner if is_fused else GenericRunner
    check_architecture(runner_type, checkpoint, hardware)
    return runner_type


def measure_speed(runner: Runner, width: int) -> float:
    """Tokens a second through one block, for one stream. The best of a few, since neighbours may be loading."""
    hidden = torch.ones(1, width)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 20 and sum(times) < 0.5):
        start = time.perf_counter()
        runner.run(hidden, [Segment(0, 1, [0])], runner.span)
        times.append(time.perf_counter() - start)
    runner.store.release([0])
    return len(runner.span) / min(times)
