"""The short convolution, against torch's own on each example alone, in fp64."""

import types

import pytest
import torch

from llmft.kernels.convolution import convolution, plain_convolution
from llmft.model.forward import recurrent_kernels
from tests.support.interpreter import interpreted
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

LENGTHS = [140, 1, 2, 37]
# Channels, taps, dilation, and whether there are a bias and an activation.
CASES = [(300, 4, 1, False, True), (64, 3, 1, True, False), (24, 4, 2, True, True)]


def _errors(function, device, dtype, channels, taps, dilation, has_bias, has_silu):
    torch.manual_seed(0)
    shapes = [(sum(LENGTHS), channels)] * 2 + [(channels, taps)] + [(channels,)] * has_bias
    direction, *parts = (torch.randn(shape).to(dtype) for shape in shapes)
    ours, exact = ([part.to(device, kind).requires_grad_() for part in parts] for kind in (dtype, torch.float64))
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])
    output = function(*ours[:2], ours[2] if has_bias else None, positions, dilation, has_silu)
    padded = (torch.nn.functional.pad(rows.T, (dilation * (taps - 1), 0)) for rows in exact[0].split(LENGTHS))
    settings = {"dilation": dilation, "groups": channels}
    plain = torch.cat([torch.conv1d(rows, exact[1][:, None], *exact[2:], **settings).T for rows in padded])
    plain = torch.nn.functional.silu(plain) if has_silu else plain
    actual, expected = (
        [out, *torch.autograd.grad(out, leaves, direction.to(out))] for out, leaves in ((output, ours), (plain, exact))
    )
    return [relative_distance({0: one.double()}, {0: other}) for one, other in zip(actual, expected, strict=True)]


def _all_errors(function, device, dtype):
    return [error for case in CASES for error in _errors(function, device, dtype, *case)]


def test_the_formula_is_exact():
    assert max(_all_errors(plain_convolution, "cpu", torch.float32)) < 1e-6


@pytest.mark.slow
def test_the_kernels_are_exact_in_the_interpreter(monkeypatch):
    assert max(interpreted(monkeypatch, _all_errors, convolution, "cpu", torch.float32)) < 1e-6


@pytest.mark.gpu
def test_the_kernels_are_right_to_rounding_on_a_gpu():
    assert max(run_ranks(1, _all_errors, convolution, "cuda", torch.bfloat16, gpu=True)[0]) < 5e-3


def test_a_layers_gradient_lies_in_memory_as_its_input_does(monkeypatch):
    """Token by token, as the product before it gives the one and takes the other."""
    monkeypatch.setattr(recurrent_kernels, "plain_convolution", lambda rows, *unused: rows.flip(0).contiguous())
    rows, scan = torch.randn(1, 7, 4, requires_grad=True), types.SimpleNamespace(positions=[None])
    output = recurrent_kernels._convolution(rows.transpose(1, 2), None, scan=scan).transpose(1, 2)

    [gradient] = torch.autograd.grad(output, rows, torch.ones(1, 7, 4))

    assert gradient.is_contiguous()
