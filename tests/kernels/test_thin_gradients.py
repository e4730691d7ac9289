"""The kernel for an adapter's two thin gradients, against torch's products in fp64."""

import pytest
import torch

from tests.support.interpreter import interpreted
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance


def _errors(device, dtype):
    from llmft.kernels.thin_gradients_triton import thin_gradients

    torch.manual_seed(0)
    errors = []
    for tokens, width, rank in [(1100, 600, 16), (70, 256, 3), (64, 520, 24)]:
        parts = [torch.randn(shape).to(device, dtype) for shape in ((tokens, width), (width, rank), (tokens, rank))]
        gradient, up, low = (part.double() for part in parts)
        pairs = zip(thin_gradients(*parts), (gradient @ up, gradient.T @ low), strict=True)
        errors += [relative_distance({0: ours.double()}, {0: exact}) for ours, exact in pairs]
    return errors


@pytest.mark.slow
def test_it_is_exact_in_the_interpreter(monkeypatch):
    assert all(error < 1e-6 for error in interpreted(monkeypatch, _errors, "cpu", torch.float32))


@pytest.mark.gpu
def test_it_is_right_to_rounding_on_a_gpu():
    [errors] = run_ranks(1, _errors, "cuda", torch.bfloat16, gpu=True)

    assert all(error < 4e-3 for error in errors), errors
