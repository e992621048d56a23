"""Choose the runner for a model, and time it."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch

from swarm_core.checkpoints.checkpoint import Checkpoint
from swarm_core.runners import fused
from swarm_core.runners.check import UnsupportedError, check_architecture
from swarm_core.runners.generic import GenericRunner
from swarm_core.runners.interface import Hardware, Runner, Segment
from swarm_core.runners.separate import SeparateRunner


def choose_runner(checkpoint: Checkpoint, hardware: Hardware, may_fuse: bool = True) -> Callable[..., Runner]:
    """The fastest that gets this architecture right. Refuses one that none does."""
    is_fused = may_fuse and hardware.device.type == "cpu" and fused.fits(checkpoint.config)
    # The fused runner uses torch only to copy, and idle torch threads would spin on the team's cores.
    torch.set_num_threads(1 if is_fused else hardware.team.size)
    batching: Callable[..., Runner] = fused.FusedRunner if is_fused else GenericRunner
    with suppress(UnsupportedError):
        check_architecture(batching, checkpoint, hardware)
        return batching
    check_architecture(SeparateRunner, checkpoint, hardware)
    return SeparateRunner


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
