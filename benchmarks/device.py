"""Check the generic runner on a device against transformers, and time both on an 8B-shaped model with random weights.

python benchmarks/device.py [--device cuda] [--layers 32]

It needs no network daemon. With 32 layers it takes 16 GB of temporary disk, and 40 GB on the device.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from shapes import write_random
from transformers import AutoModelForCausalLM

from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.kernels.team import Team
from swarm_core.models.checkpoint import open_checkpoint
from swarm_core.models.ends import Ends
from swarm_core.runners.generic import GenericRunner
from swarm_core.runners.interface import Hardware, Segment

PROMPT, STEPS, TOLERANCE = 96, 16, 0.05


def seconds_a_step(step: Callable[[int], torch.Tensor]) -> tuple[float, torch.Tensor]:
    step(PROMPT)
    start = time.perf_counter()
    for position in range(PROMPT + 1, PROMPT + STEPS):
        last = step(position)
    return (time.perf_counter() - start) / (STEPS - 1), last


@torch.inference_mode()
def compare(folder: Path, device: torch.device) -> bool:
    """The blocks only: a swarm's head is on its gateway."""
    checkpoint, team = open_checkpoint(str(folder)), Team(1)
    blocks, ends = range(checkpoint.block_count), Ends(checkpoint, team)
    runner = GenericRunner(checkpoint, blocks, Hardware(device, torch.bfloat16, team, 1 << 30))
    local = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).model.to(device)
    pages, agrees = -(-(PROMPT + STEPS) // PAGE_TOKENS), True
    for batch in (1, 8):
        tokens = torch.randint(1000, (batch, PROMPT + STEPS))

        def ours(start: int, size: int = 1, tokens: torch.Tensor = tokens) -> torch.Tensor:
            hidden = ends.embed(
                tokens[:, start : start + size].flatten().tolist(), [*range(start, start + size)] * len(tokens)
            )
            segments = [Segment(start, size, range(row * pages, (row + 1) * pages)) for row in range(len(tokens))]
            return runner.run(hidden, segments, blocks)

        ours(0, PROMPT)
        cache = local(tokens[:, :PROMPT].to(device), use_cache=True).cache

        def theirs(start: int, tokens: torch.Tensor = tokens, cache: object = cache) -> torch.Tensor:
            return local(tokens[:, start : start + 1].to(device), cache=cache)[0][:, 0].float().cpu()

        (our_s, found), (their_s, expected) = seconds_a_step(ours), seconds_a_step(theirs)
        error = float((ends.final_states(found) - expected).norm() / expected.norm())
        print(f"{batch} streams: {1000 * our_s:.1f} ms, transformers {1000 * their_s:.1f}, {error:.1%} apart")
        agrees &= error < TOLERANCE
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
        write_random(Path(folder), vocab_size=1024, num_hidden_layers=options.layers, **sizes)
        raise SystemExit(not compare(Path(folder), torch.device(options.device)))


if __name__ == "__main__":
    main()
