"""Grouped products, against each token's own merged matrices in fp64."""

import itertools

import pytest
import torch

from llmft.kernels.grouped_product import Stack, grouped_product, routes_of
from llmft.model.lora.nf4 import NF4Stack
from tests.support.interpreter import interpreted
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

COUNTS = [0, 130, 1, 0, 13, 0]
# Inputs, outputs and rank: aligned ones, and some that the kernels refuse.
SIZES = [(80, 144, 8), (64, 128, 0), (16, 40, 20), (30, 7, 3)]
needs_grouped_products = pytest.mark.skipif(torch.__version__ < "2.10", reason="it is of the current stack")


def _errors(device, dtype, in_triton, sizes, transposes, spreads, quantizes):
    torch.manual_seed(0)
    (inputs, outputs, rank), experts = sizes, torch.arange(6).repeat_interleave(torch.tensor(COUNTS)).to(device)
    chosen = experts[torch.randperm(len(experts))].view(-1, 2)
    order = chosen.flatten().argsort(stable=True)
    shapes = [(6, outputs, inputs) if transposes else (6, inputs, outputs), (len(chosen if spreads else order), inputs)]
    shapes += [(6, rank, inputs), (6, rank, outputs)] * bool(rank)
    ours = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    stack, exact = Stack(ours[0], None, outputs, transposes), [part.detach().double() for part in ours]
    if quantizes:
        nf4 = NF4Stack(ours[0], torch.device(device))
        stack, exact[0] = Stack(nf4.codes, nf4.scales, outputs, transposes), nf4.decoded(nf4.codes, nf4.scales).double()
    output = grouped_product(ours[1], routes_of(chosen, 6)[0], stack, ours[2:] or None, spreads, in_triton)

    matrices, states, *factors = (part.requires_grad_() for part in exact)
    merged = (matrices.mT if transposes else matrices) + (factors[0].mT @ factors[1] if rank else 0)
    plain = torch.einsum("ri,rio->ro", states[order // 2] if spreads else states, merged[experts])
    plain = plain if spreads else plain.new_zeros(len(chosen), outputs).index_add(0, order // 2, plain)
    direction = torch.randn_like(output)
    actual = output, *torch.autograd.grad(output, ours[quantizes:], direction)
    expected = plain, *torch.autograd.grad(plain, exact[quantizes:], direction.double())
    return [relative_distance({0: one.double()}, {0: other}) for one, other in zip(actual, expected, strict=True)]


def _all_errors(device, dtype, in_triton):
    cases = itertools.product(SIZES, *[(False, True)] * 3)
    return [error for case in cases for error in _errors(device, dtype, in_triton, *case)]


@needs_grouped_products
def test_any_size_and_idle_experts_are_exact():
    assert all(error < 1e-6 for error in _all_errors("cpu", torch.float32, False))


@needs_grouped_products
@pytest.mark.slow
def test_our_kernels_are_exact_in_the_interpreter(monkeypatch):
    assert all(error < 1e-6 for error in interpreted(monkeypatch, _all_errors, "cpu", torch.float32, True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "in_triton", "rounding"),
    [
        (torch.bfloat16, True, 4e-3),
        (torch.bfloat16, False, 4e-3),
        (torch.float16, True, 5e-4),
        (torch.float32, False, 1e-6),
    ],
)
def test_they_are_right_to_rounding_on_a_gpu(dtype, in_triton, rounding):
    [errors] = run_ranks(1, _all_errors, "cuda", dtype, in_triton, gpu=True)

    assert all(error < rounding for error in errors), errors
