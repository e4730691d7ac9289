"""Grouped products, against a loop over the groups in fp64."""

import pytest
import torch

from llmft.kernels.grouped_product import grouped_product
from llmft.model.lora.nf4 import NF4Stack
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

COUNTS = [0, 131, 1, 0, 13, 0]
# Aligned sizes, a thin adapter's, and some that the kernel refuses.
SIZES = [(64, 128), (64, 8), (4, 64), (30, 7)]


def _errors(device, dtype, inputs, outputs, transposes, quantizes):
    torch.manual_seed(0)
    shape = (outputs, inputs) if transposes else (inputs, outputs)
    ours = [torch.randn(*size).to(device, dtype).requires_grad_() for size in ((sum(COUNTS), inputs), (6, *shape))]
    ends, exact = torch.tensor(COUNTS).cumsum(0).to(device, torch.int32), [part.detach().double() for part in ours]
    if quantizes:
        stack = NF4Stack(ours.pop(), torch.device(device))
        output, exact[1] = stack(ours[0], ends, transposes), stack.decoded(stack.codes, stack.scales).double()
    else:
        output = grouped_product(*ours, ends, transposes)
    states, matrices = (part.requires_grad_() for part in exact)
    groups = zip(states.split(COUNTS), matrices.mT if transposes else matrices, strict=True)
    plain, direction = torch.cat([rows @ matrix for rows, matrix in groups]), torch.randn_like(output)
    actual = output, *torch.autograd.grad(output, ours, direction)
    expected = plain, *torch.autograd.grad(plain, exact[: len(ours)], direction.double())
    return [relative_distance({0: one.double()}, {0: other}) for one, other in zip(actual, expected, strict=True)]


def _all_errors(device, dtype):
    cases = [(*sizes, transposes, nf4) for sizes in SIZES for transposes in (False, True) for nf4 in (False, True)]
    return [error for case in cases for error in _errors(device, dtype, *case)]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it is of the current stack")
def test_any_size_and_idle_groups_are_exact():
    assert all(error < 1e-6 for error in _all_errors("cpu", torch.float32))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 4e-3), (torch.float16, 5e-4), (torch.float32, 1e-6)])
def test_they_are_right_to_rounding_on_a_gpu(dtype, rounding):
    [errors] = run_ranks(1, _all_errors, "cuda", dtype, gpu=True)

    assert all(error < rounding for error in errors), errors
