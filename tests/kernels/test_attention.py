"""Our attention kernels, against torch's attention on each example alone."""

import pytest
import torch

from llmft.kernels.attention import TILE, tiled_attention, tiles_of
from tests.support.interpreter import interpreted
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

LENGTHS = [2 * TILE + 44, 1, 77, TILE, TILE + 1]
SCALE = 0.2


def _each_example_alone(query, key, value, lengths):
    examples = zip(*(states.transpose(0, 1).split(lengths, 1) for states in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(*example, is_causal=True, scale=SCALE, enable_gqa=True) for example in examples]
    return torch.cat(outputs, 1).transpose(0, 1)


def _errors(device, dtype, lengths, key_heads, size):
    torch.manual_seed(0)
    direction, *states = (torch.randn(sum(lengths), heads, size).to(dtype) for heads in (2, 2, key_heads, key_heads))
    ours, exact = ([part.to(device, kind).requires_grad_() for part in states] for kind in (dtype, torch.float64))
    outputs = tiled_attention(*ours, tiles_of(lengths, device), SCALE), _each_example_alone(*exact, lengths)
    actual, expected = (
        [output, *torch.autograd.grad(output, leaves, direction.to(output))]
        for output, leaves in zip(outputs, (ours, exact), strict=True)
    )
    return [relative_distance({0: one.double()}, {0: other}) for one, other in zip(actual, expected, strict=True)]


def _worst_error(device, dtype):
    cases = [(LENGTHS, 1, 64), (LENGTHS, 2, 128), ([5], 1, 64)]
    return max(error for case in cases for error in _errors(torch.device(device), dtype, *case))


@pytest.mark.slow
def test_the_kernels_are_exact_in_the_interpreter(monkeypatch):
    error = interpreted(monkeypatch, _worst_error, "cpu", torch.float32)

    assert error < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_the_kernels_are_right_to_rounding_on_a_gpu(dtype, rounding):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernels are for Hopper")
    [error] = run_ranks(1, _worst_error, "cuda", dtype, gpu=True)

    assert error < rounding
