"""int8 and int4: the kernels and plain torch agree with the weights that they stand for."""

import pytest
import torch

from swarm_core.checkpoints.opening import open_checkpoint
from swarm_core.kernels.quantizing import quantize
from swarm_core.kernels.team import Team
from swarm_core.models.ends import Ends
from swarm_core.models.sizing import measure_sizes
from swarm_core.packing.matrices import Codes, Panels
from swarm_core.runners import fused
from swarm_core.runners.generic import GenericRunner
from swarm_core.runners.interface import Hardware, Segment
from tests.swarm import prompt
from tests.tiny import reference, save_model

CPU, TEAM = torch.device("cpu"), Team(2)
pytestmark = pytest.mark.parametrize("quant", ["int8", "int4"])


def rounded(weight, quant):
    codes, scales = quantize(weight, quant)
    return (codes * scales.float()[..., None]).flatten(1)[:, : weight.shape[1]]


def test_rounding_is_no_worse_than_scaling_by_the_largest(quant):
    torch.manual_seed(0)
    weight = torch.randn(64, 320) * torch.rand(64, 320).pow(3) * torch.logspace(-12, 6, 64)[:, None]
    weight[0] = 0
    groups, most = weight.view(64, 10, 32), 127 if quant == "int8" else 7
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / most
    plain = ((groups / scales).round() * scales).view_as(weight)
    assert ((rounded(weight, quant) - weight).norm(dim=1) <= 1.25 * (plain - weight).norm(dim=1)).all()


@pytest.mark.parametrize(("outputs", "depth"), [(1, 1), (17, 33), (130, 640)])
def test_both_kinds_of_matrix_multiply_by_the_rounded_weights(quant, outputs, depth):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, depth).bfloat16(), torch.randn(outputs)
    for matrices in (Panels((2, outputs, depth), quant, TEAM), Codes((2, outputs, depth), quant, CPU, torch.float32)):
        for first in range(0, outputs, 48):
            matrices.write(1, first, weight[first : first + 48])
        for rows in [*range(1, 15), 50]:
            x = torch.randn(rows, depth)
            torch.testing.assert_close(
                matrices.apply(x, bias, 1), x @ rounded(weight, quant).T + bias, atol=2e-4, rtol=0
            )


@pytest.mark.parametrize(
    ("family", "runner_type", "dtype"),
    [
        ("llama", fused.FusedRunner, torch.float32),
        ("llama", GenericRunner, torch.float32),
        ("gpt2", GenericRunner, torch.float32),
        ("mixtral", GenericRunner, torch.float32),
        ("llama", GenericRunner, torch.float16),  # The way of a GPU.
        ("mixtral", GenericRunner, torch.float16),
    ],
)
def test_a_runner_matches_transformers_on_the_rounded_weights(tmp_path, quant, family, runner_type, dtype):
    sizes = {"intermediate_size": 96, "tie_word_embeddings": False}
    checkpoint = open_checkpoint(str(save_model(tmp_path, family, sizes=sizes)))
    model, tokens = reference(tmp_path).requires_grad_(False), prompt(0, 40)
    for name, weight in model.named_parameters():
        if name == "lm_head.weight":
            weight.copy_(rounded(weight, "int8"))
        elif ".h." in name and weight.ndim == 2:
            weight.copy_(rounded(weight.T, quant).T)
        elif "_proj" in name and weight.ndim > 1:
            weight.copy_(rounded(weight.flatten(0, -2), quant).view_as(weight))
    assert runner_type is GenericRunner or fused.fits(checkpoint.config, quant)
    ends, blocks = Ends(checkpoint, TEAM, quant=quant), range(checkpoint.block_count)
    runner = runner_type(checkpoint, blocks, Hardware(CPU, dtype, TEAM, 1 << 20, quant))
    logits = ends.logits(runner.run(ends.embed(tokens, range(40)), [Segment(0, 40, [0, 1])], blocks))
    errors = (logits - model(torch.tensor([tokens])).logits[0]).abs().amax(1)
    assert errors.max() < 1e-3 if dtype == torch.float32 else errors.median() < 0.05


def test_more_blocks_fit(tiny_folder, quant):
    whole, small = (measure_sizes(open_checkpoint(str(tiny_folder)), quant=name) for name in ("none", quant))
    assert small.weight_bytes(4) == pytest.approx(whole.weight_bytes(4) * {"int8": 17, "int4": 9}[quant] / 32, abs=1)
    assert small.download_bytes(4) == whole.download_bytes(4)
