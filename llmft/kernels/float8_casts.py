"""Rounds matrices to fp8, with one scale for the whole or one for each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from llmft.kernels.operators import operator

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
# A row's scale is the power of two that takes its largest value to between this and twice this.
_TOP = 128.0
SMALLEST = 2.0**-100


class Rounded(NamedTuple):
    values: torch.Tensor
    units: torch.Tensor
    """What a value of 1 stands for, as a column."""
    dtype: torch.dtype


def rounded_rows(parts: Sequence[torch.Tensor]) -> Rounded:
    """Of the matrices side by side."""
    first = parts[0]
    if not first.is_cuda:
        joined = torch.cat(list(parts), 1).float()
        units = torch.exp2(torch.frexp(joined.abs().amax(1, keepdim=True).clamp(min=SMALLEST)).exponent - 1.0) / _TOP
        return Rounded((joined / units).to(VALUES), units, first.dtype)
    from llmft.kernels.float8_triton import round_rows_into

    values = first.new_empty(len(first), sum(part.shape[1] for part in parts), dtype=VALUES)
    units = first.new_empty(len(first), 1, dtype=torch.float32)
    round_rows_into(tuple(part.contiguous() for part in parts), values, units, _TOP, SMALLEST)
    return Rounded(values, units, first.dtype)


def cast_into(values: torch.Tensor, scale: torch.Tensor, plain: Any, transposed: Any) -> None:
    """The scaled matrix and its transpose, each unless it is None."""
    limit = torch.finfo((transposed if plain is None else plain).dtype).max
    if values.is_cuda:
        from llmft.kernels import float8_triton

        float8_triton.cast_into(values.contiguous(), scale, plain, transposed, limit)
        return
    scaled = (values.float() * scale).clamp(-limit, limit)
    for result, source in ((plain, scaled), (transposed, scaled.T)):
        if result is not None:
            result.copy_(source)


def _empty_results(
    values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> list[torch.Tensor]:
    shapes = [values.shape] * plain + [values.shape[::-1]] * transposed
    return [values.new_empty(shape, dtype=dtype) for shape in shapes]


@operator("cast_to_float8", _empty_results)
def cast(
    values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> list[torch.Tensor]:
    """The scaled matrix and then its transpose, each if it is asked for."""
    results = _empty_results(values, scale, dtype, plain, transposed)
    cast_into(values, scale, results[0] if plain else None, results[-1] if transposed else None)
    return results
