"""fp8 products with frozen weights. No sum runs over tokens, so each token can have a scale of its own."""

from collections.abc import Sequence
from typing import Any

import torch

from llmft.kernels.float8_casts import SMALLEST, VALUES, Rounded, cast_into
from llmft.runtime import compat

# A scale is kept, and not every edit of a weight shows, such as one through `.data` or of a shard.
_ROOM_TO_GROW = 2


def shared_scale(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    # Row by row first, which the compiler does faster.
    largest = torch.stack([weight.abs().amax(1).amax() for weight in weights]).amax()
    return torch.finfo(VALUES).max / _ROOM_TO_GROW / largest.float().clamp(min=SMALLEST)


def forward_product(rows: Rounded, weight: torch.Tensor, scale: Any, output: torch.Tensor | None) -> torch.Tensor:
    cast_into(weight, scale, right := weight.new_empty(weight.shape, dtype=VALUES), None)
    return _product(rows, right, scale, output)


def backward_product(d_outputs: Rounded, weights: Sequence[torch.Tensor], scale: Any) -> torch.Tensor:
    """With the weights one below the other. The card wants them transposed."""
    right = weights[0].new_empty(weights[0].shape[1], d_outputs.values.shape[1], dtype=VALUES)
    for weight, columns in zip(weights, right.split(list(map(len, weights)), 1), strict=True):
        cast_into(weight, scale, None, columns)
    return _product(d_outputs, right, scale, None)


def _product(left: Rounded, right: torch.Tensor, scale: torch.Tensor, output: torch.Tensor | None) -> torch.Tensor:
    units = scale.expand(1, len(right)).reciprocal()
    if not right.is_cuda:
        product = (left.values.float() @ right.float().T * left.units * units).to(left.dtype)
        return product if output is None else output.copy_(product)
    # Over a row of 28,672 values, coarse sums are off by 0.5%, and the factors' rounding by 4%.
    return compat.float8_product(left.values, right, left.units, units, left.dtype, sums_coarsely=True, output=output)
