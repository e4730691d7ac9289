"""Attention over a cache, against the packed formula's last token in fp64."""

import pytest
import torch

from llmft.kernels.cached_attention import Rows, plain_cached_attention
from llmft.kernels.plain_attention import plain_attention
from tests.support.interpreter import interpreted
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

SLOTS, STARTS, LAST = [2, 0, 3], [0, 131, 140], 140
# The heads of the queries and of the keys, their size, the window, the soft cap, and whether there are sinks.
CASES = [(8, 2, 64, None, None, False), (7, 1, 24, 70, 2.0, False), (2, 2, 512, 3, None, True)]


def _error(function, device, dtype, heads, key_heads, size, window, cap, has_sinks):
    torch.manual_seed(0)
    shapes = (3, heads, size), *[(4, key_heads, 150, size)] * 2, (heads,)
    query, key, value, sinks = (torch.randn(shape).to(device, dtype) for shape in shapes)
    # As memory that nothing has written may be.
    key[:, :, LAST + 1 :] = value[:, :, LAST + 1 :] = key[0, :, :131] = value[0, :, :131] = torch.nan
    rows = Rows(*(torch.tensor(each, device=device) for each in (SLOTS, STARTS, [LAST])))
    ours, exact = function(query, key, value, rows, 0.2, window, cap, sinks if has_sinks else None), []
    for own, slot, start in zip(query, SLOTS, STARTS, strict=True):
        states = own[None, :, None], *(each[slot : slot + 1, :, start : LAST + 1] for each in (key, value))
        scoring = 0.2, window, cap, sinks.double() if has_sinks else None, 0, torch.tensor([1])
        exact.append(
            plain_attention(*(each.double() for each in states), torch.tensor([LAST + 1 - start]), *scoring)[0]
        )
    return relative_distance({0: ours.double()}, {0: torch.cat(exact)})


def _largest_error(device, dtype, in_triton=True):
    function = (
        pytest.importorskip("llmft.kernels.cached_attention_triton").attend if in_triton else plain_cached_attention
    )
    return torch.tensor([_error(function, device, dtype, *case) for case in CASES]).max().item()


def test_the_formula_is_exact():
    assert _largest_error("cpu", torch.float32, in_triton=False) < 1e-5


@pytest.mark.slow
def test_the_kernel_is_exact_in_the_interpreter(monkeypatch):
    assert interpreted(monkeypatch, _largest_error, "cpu", torch.float32) < 1e-5


@pytest.mark.gpu
def test_the_kernel_is_right_to_rounding_on_a_gpu():
    assert run_ranks(1, _largest_error, "cuda", torch.bfloat16, gpu=True)[0] < 1e-2
