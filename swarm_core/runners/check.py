"""Refuse an architecture that a runner would get wrong, by trying it on a tiny copy first.

Packing sessions into one row is silently wrong for ALiBi and recurrent layers, among others, and no
field of a config says so reliably.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from swarm_core.blocks import split_evenly
from swarm_core.errors import SwarmgateError, first_line
from swarm_core.models.checkpoint import Checkpoint
from swarm_core.models.ends import Ends
from swarm_core.models.files import FolderFiles
from swarm_core.models.skeleton import context_length
from swarm_core.models.tiny import random_model, tiny_config
from swarm_core.runners.interface import Hardware, Runner, Segment

RunnerType = Callable[[Checkpoint, range, Hardware], Runner]
TOLERANCE = 1e-3  # Of the largest logit. Rounding stays near 1e-6, and a wrong mask or position exceeds 1e-2.
PAGES = [[0], [1]]
# Passes of (session, start, end). Session 1 goes back over positions 9 to 12, which first held other tokens.
WRONG_TURN = [(0, 0, 3), (1, 0, 12)]
PASSES = [[(1, 9, 19), (0, 3, 4)], [(0, 4, 5), (1, 19, 20)]]


def check_architecture(runner_type: RunnerType, checkpoint: Checkpoint, hardware: Hardware) -> None:
    exact = replace(hardware, device=torch.device("cpu"), dtype=torch.float32, cache_bytes=64 << 20, quant="none")
    stored_as = checkpoint.dtype
    try:
        with TemporaryDirectory() as folder:
            error = _largest_error(runner_type, checkpoint, stored_as, exact, Path(folder))
        if not error < TOLERANCE:
            raise ValueError("its output differs from transformers' when requests share a batch")
    except OSError as cause:
        raise SwarmgateError(f"Can't write a temporary file: {first_line(cause)}. Free some disk space.") from cause
    except Exception as cause:  # Model code that was not written for this can fail in any way.
        raise SwarmgateError(
            f"{checkpoint.name} has the architecture {checkpoint.config.model_type!r}, which Swarmgate can't serve "
            f"exactly ({first_line(cause)}). Choose a model from docs/models.md."
        ) from cause


def _largest_error(
    runner_type: RunnerType, original: Checkpoint, stored_as: torch.dtype, hardware: Hardware, folder: Path
) -> float:
    model = random_model(tiny_config(original.config), stored_as)
    length = min(20, context_length(model.config))
    tokens = torch.randint(model.config.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    expected = model(tokens, use_cache=False).logits
    torch.nn.Module.to(model, stored_as)
    model.save_pretrained(folder)

    checkpoint = Checkpoint(FolderFiles(folder))
    ends = Ends(checkpoint, hardware.team)
    runner = runner_type(checkpoint, range(checkpoint.block_count), hardware)

    def logits(steps: list[tuple[int, int, int]], ids: torch.Tensor) -> torch.Tensor:
        packed = [int(token) for session, start, end in steps for token in ids[session, start:end]]
        hidden = ends.embed(packed, [position for _, start, end in steps for position in range(start, end)])
        segments = [Segment(start, end - start, PAGES[session]) for session, start, end in steps]
        for blocks in split_evenly(checkpoint.block_count, min(2, checkpoint.block_count)):
            hidden = runner.run(hidden, segments, blocks)
        return ends.logits(hidden)

    logits(WRONG_TURN, tokens.index_fill(1, torch.arange(9, 12), 1))
    actual = torch.cat([logits(steps, tokens) for steps in PASSES])
    wanted = torch.cat([expected[session, start:end] for steps in PASSES for session, start, end in steps])
    return float((actual - wanted).abs().max() / wanted.abs().max())
