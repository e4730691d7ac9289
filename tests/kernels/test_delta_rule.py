"""The gated delta rule, against its recurrence token by token in fp64."""

import pytest
import torch

from llmft.kernels.delta_rule import CHUNK, delta_rule, plain_delta_rule, scan_of
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

LENGTHS = [2 * CHUNK + 9, 1, CHUNK, 30]
SCALE = 0.3


def _token_by_token(query, key, value, decay, rate, positions):
    outputs, (query, key) = [], (part.repeat_interleave(value.shape[2] // key.shape[2], 2) for part in (query, key))
    for at, position in enumerate(positions):
        if position == 0:
            state = value.new_zeros(value.shape[2], key.shape[3], value.shape[3])
        state = state * decay[0, at, :, None, None].exp()
        surprise = value[0, at] - torch.einsum("hk,hkv->hv", key[0, at], state)
        state = state + torch.einsum("h,hk,hv->hkv", rate[0, at], key[0, at], surprise)
        outputs.append(SCALE * torch.einsum("hk,hkv->hv", query[0, at], state))
    return torch.stack(outputs).unsqueeze(0)


def _errors(rule, device, dtype, size, highest_rate=1.0):
    torch.manual_seed(0)
    tokens, positions = sum(LENGTHS), torch.cat([torch.arange(length) for length in LENGTHS])
    direction, *states = (torch.randn(1, tokens, heads, size).to(device, dtype) / size**0.5 for heads in (4, 2, 2, 4))
    states += [torch.rand(1, tokens, 4, device=device) * factor for factor in (-0.1, highest_rate)]
    ours, exact = (
        [part.requires_grad_() for part in states],
        [part.detach().double().requires_grad_() for part in states],
    )
    scan = scan_of(LENGTHS, positions[None].to(device), torch.tensor([0, *LENGTHS]).cumsum(0).to(device, torch.int32))
    outputs = rule(*ours, SCALE / highest_rate, scan), _token_by_token(*exact, positions.tolist()) / highest_rate
    actual, expected = (
        [output, *torch.autograd.grad(output, leaves, direction.to(output))]
        for output, leaves in zip(outputs, (ours, exact), strict=True)
    )
    return [relative_distance({0: one.double()}, {0: other}) for one, other in zip(actual, expected, strict=True)]


def test_the_formula_that_the_start_up_check_trusts_is_exact():
    assert all(error < 1e-5 for error in _errors(plain_delta_rule, "cpu", torch.float32, 8))


def _errors_of_the_kernels():
    # The second rate is Mamba's.
    return [error for rate in (1.0, 2.0**-40) for error in _errors(delta_rule, "cuda", torch.bfloat16, 128, rate)]


@pytest.mark.gpu
def test_the_kernels_are_right_to_rounding_on_a_gpu():
    pytest.importorskip("fla")
    [errors] = run_ranks(1, _errors_of_the_kernels, gpu=True)

    assert all(error < 1e-2 for error in errors), errors
