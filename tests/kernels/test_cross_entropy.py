"""The GPU's cross-entropy kernel, against torch's in double precision."""

import pytest
import torch

from llmft.kernels.cross_entropy import LogitTransform, chunk_edges
from tests.support.interpreter import interpreted
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance


def _errors(device, dtype, vocabulary, scale, cap):
    from llmft.kernels.cross_entropy_triton import cross_entropy_in_place

    torch.manual_seed(0)
    raw, labels = (4 * torch.randn(3, vocabulary)).to(dtype), torch.tensor([0, vocabulary // 2, vocabulary - 1])
    raw[2, :-9] = -torch.inf
    exact = raw.double().requires_grad_()
    logits = exact * scale if cap is None else cap * torch.tanh(exact * scale / cap)
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    expected.sum().backward()

    losses, gradient = cross_entropy_in_place(raw.to(device), labels.to(device), LogitTransform(scale, cap))
    pairs = (losses, expected), (gradient, exact.grad)
    return [relative_distance({0: ours.double().cpu()}, {0: theirs}) for ours, theirs in pairs]


def _worst_errors(device, dtype):
    cases = [(131, 1.0, None), (50_257, 0.5, None), (33_024, 2.0, 5.0)]
    return torch.tensor([_errors(device, dtype, *case) for case in cases]).amax(0).tolist()


@pytest.mark.ci
@pytest.mark.slow
def test_it_is_exact_in_the_interpreter(monkeypatch):
    losses, gradient = interpreted(monkeypatch, _worst_errors, "cpu", torch.float32)

    assert losses < 1e-6
    assert gradient < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 4e-3), (torch.float32, 1e-5)])
def test_it_is_right_to_the_gradients_rounding_on_a_gpu(dtype, rounding):
    [(losses, gradient)] = run_ranks(1, _worst_errors, "cuda", dtype, gpu=True)

    assert losses < 1e-6
    assert gradient < rounding


@pytest.mark.parametrize(
    ("counts", "edges"),
    [([10], [0, 4, 8, 10]), ([8], [0, 4, 8]), ([1, 2, 3, 1, 4], [0, 3, 7, 11]), ([2, 9, 1], [0, 2, 6, 10, 12])],
)
def test_only_a_run_that_is_longer_than_a_chunk_is_cut(counts, edges):
    assert chunk_edges(counts, 4) == edges
