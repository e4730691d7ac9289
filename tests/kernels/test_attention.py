"""Our attention kernels, against the formula on each example alone, in fp64."""

import pytest
import torch

from llmft.kernels.attention import LONG, TILE, tiled_attention, tiles_of
from tests.support.interpreter import interpreted
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

LENGTHS = [2 * TILE + 44, 1, 77, TILE, TILE + 1]
SCALE = 0.2
# The lengths, the heads of the keys, their size, the window, the soft cap, whether there are sinks, and the queries.
CASES = {
    "plain": [(LENGTHS, 1, 64), (LENGTHS, 2, 128), ([5], 1, 64)],
    "windows": [(LENGTHS, 1, size, window) for size in (64, 128) for window in (3, TILE, TILE + 43)],
    "sinks": [(LENGTHS, 1, 64, None, None, True), (LENGTHS, 1, 64, TILE, None, True)],
    "wide heads": [(LENGTHS, 1, 512), (LENGTHS, 1, 256), (LENGTHS, 2, 512, 70, None, True)],
    "shared prefixes": [
        (LENGTHS, 1, size, window, None, True, [2 * TILE + 44, 1, 30, 1, 70])
        for size in (64, 128)
        for window in (None, 50)
    ]
    + [([TILE * 3, TILE * 3 - 5], 1, 512, None, None, False, [TILE * 3, 60])],
    "soft caps": [(LENGTHS, 1, 128, None, 1.5), (LENGTHS, 2, 256, 70, 50.0)],
}


def _alone(query, key, value, window, cap, sinks):
    places = torch.arange(len(key), device=query.device)
    distance, (key, value) = places[-len(query) :, None] - places, (each.expand(-1, 2, -1) for each in (key, value))
    scores = SCALE * torch.einsum("qhd,khd->hqk", query, key)
    weights = (scores if cap is None else cap * (scores / cap).tanh()).exp()
    weights = weights * ((distance >= 0) & (distance < (window or len(key))))
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def _errors(device, dtype, lengths, key_heads, size, window=None, cap=None, has_sinks=False, queries=None, long=LONG):
    torch.manual_seed(0)
    sizes = [(queries or lengths, 2)] * 2 + [(lengths, key_heads)] * 2
    direction, *states = (torch.randn(sum(own), heads, size).to(dtype) for own, heads in sizes)
    states += [torch.tensor([2.0, -0.5])] * has_sinks
    ours, exact = ([part.to(device, kind).requires_grad_() for part in states] for kind in (dtype, torch.float64))
    examples = zip(exact[0].split(queries or lengths), *(part.split(lengths) for part in exact[1:3]), strict=True)
    outputs = (
        tiled_attention(*ours[:3], tiles_of(lengths, device, queries, long), SCALE, window, cap, *ours[3:]),
        torch.cat([_alone(*example, window, cap, exact[3] if has_sinks else None) for example in examples]),
    )
    actual, expected = (
        [output, *torch.autograd.grad(output, leaves, direction.to(output))]
        for output, leaves in zip(outputs, (ours, exact), strict=True)
    )
    return [relative_distance({0: one.double()}, {0: other}) for one, other in zip(actual, expected, strict=True)]


def _all_errors(device, dtype, kind):
    return [error for case in CASES[kind] for error in _errors(torch.device(device), dtype, *case)]


@pytest.mark.slow(ci="sinks")
@pytest.mark.parametrize("kind", CASES)
def test_the_kernels_are_exact_in_the_interpreter(kind, monkeypatch):
    errors = interpreted(monkeypatch, _all_errors, "cpu", torch.float32, kind)

    assert all(error < 1e-5 for error in errors), errors


@pytest.mark.gpu
@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_the_kernels_are_right_to_rounding_on_a_gpu(dtype, rounding, kind):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("the kernels need Ampere or later")
    [errors] = run_ranks(1, _all_errors, "cuda", dtype, kind, gpu=True)

    assert all(error < rounding for error in errors), errors


def _errors_of_long_examples():
    cases = [(LENGTHS, 1, 64, None), (LENGTHS, 2, 128, None), ([3 * TILE], 1, 128, None), (LENGTHS, 1, 64, 50)]
    queries = [[TILE + 9, 1, 30, TILE, TILE + 1], None, None, None]
    return [
        error
        for case, own in zip(cases, queries, strict=True)
        for error in _errors(torch.device("cuda"), torch.bfloat16, *case, queries=own, long=TILE)
    ]


@pytest.mark.gpu
def test_long_examples_may_go_to_another_kernel():
    [errors] = run_ranks(1, _errors_of_long_examples, gpu=True)

    assert all(error < 1e-2 for error in errors), errors
