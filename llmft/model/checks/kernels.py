"""Compares our Triton kernels with torch's. In a whole block's results, rounding would hide a fault."""

import itertools
from collections.abc import Iterable

import torch

from llmft.kernels.attention import TILE, tiled_attention, tiles_of
from llmft.model.checks.probe import Probe, difference, require
from llmft.runtime import compat

_LENGTHS = [2 * TILE + 5, 1, TILE - 6]
# One layer's rounding, not a whole model's.
_ROUNDING = 0.02


@torch.enable_grad()
def check_tiled_attention(probe: Probe, shapes: Iterable[tuple[int, int, int]]) -> None:
    """A shape is the heads of the queries, those of the keys, and their size."""
    device, dtype = probe.device, probe.paths.compute_dtype
    boundaries = torch.tensor([0, *_LENGTHS], device=device).cumsum(0, dtype=torch.int32)
    for heads, key_heads, size in shapes:
        direction, *states = (
            torch.randn(sum(_LENGTHS), count, size, device=device, dtype=dtype, requires_grad=True)
            for count in (heads, heads, key_heads, key_heads)
        )
        query, key, value = states
        outputs = (
            tiled_attention(query, key, value, tiles_of(_LENGTHS, device), None),
            compat.varlen_flash_attention(
                query, key, value, boundaries, max(_LENGTHS), scale=None, window=None, dropout=0
            ),
        )
        actual, expected = ([output, *torch.autograd.grad(output, states, direction)] for output in outputs)
        require(max(map(difference, actual, expected)) <= _ROUNDING, "they differ from torch's")


def check_float8_casts(device: torch.device) -> None:
    from llmft.kernels.float8_product import GRADIENTS, VALUES, cast

    values, scale = torch.randn(272, 144) * torch.randn(272, 144).exp(), torch.tensor(100.0)
    kinds = (torch.float32, VALUES), (torch.bfloat16, VALUES), (torch.bfloat16, GRADIENTS)
    for (source, dtype), outputs in itertools.product(kinds, [(True, True), (True, False), (False, True)]):
        actual = cast(values.to(device, source), scale.to(device), dtype, *outputs)
        expected = cast(values.to(source), scale, dtype, *outputs)
        for ours, torchs in zip(actual, expected, strict=True):
            require(torch.equal(ours.cpu().float(), torchs.float()), "our fp8 casts differ from torch's")
