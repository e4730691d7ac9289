"""Products with the frozen weights under an adapter, which may be stored in NF4 or multiply in fp8."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from llmft.kernels import float8_frozen
from llmft.kernels.float8_casts import rounded_rows
from llmft.kernels.nf4 import dequantize

Frozen = tuple[torch.Tensor, torch.Tensor | None]
"""A weight and None, its NF4 codes and scales, or a weight and the one scale that it has in fp8."""
Thin = tuple[torch.Tensor, torch.Tensor]
"""Two factors, whose product is added."""


def dtype_of(frozen: Frozen) -> torch.dtype:
    weight, scales = frozen
    return weight.dtype if scales is None or _is_float8(frozen) else scales.dtype


def forward_products(rows: torch.Tensor, layers: Sequence[Frozen], thins: Sequence[Thin | None]) -> list[torch.Tensor]:
    """`rows @ weight.T` for each layer."""
    rounded = rounded_rows([rows]) if any(map(_is_float8, layers)) else None
    return [_product(None, rows, rounded, layer, thin) for layer, thin in zip(layers, thins, strict=True)]


def forward_product_into(output: torch.Tensor, rows: torch.Tensor, layer: Frozen, thin: Thin) -> None:
    _product(output, rows, rounded_rows([rows]) if _is_float8(layer) else None, layer, thin)


def _product(output: Any, rows: torch.Tensor, rounded: Any, layer: Frozen, thin: Thin | None) -> torch.Tensor:
    if _is_float8(layer):
        output = float8_frozen.forward_product(rounded, *layer, output)
        return output if thin is None else output.addmm_(*thin)
    weight = _decoded(layer, rows.shape[1]).T
    return torch.mm(rows, weight, out=output) if thin is None else torch.mm(*thin, out=output).addmm_(rows, weight)


def backward_product(
    d_outputs: Sequence[torch.Tensor], layers: Sequence[Frozen], columns: int, thin: Thin | None
) -> torch.Tensor:
    """The sum of `d_output @ weight`. The layers in fp8 must share their scale."""
    terms, total = list(zip(d_outputs, layers, strict=True)), None
    if joined := [(d_output, *layer) for d_output, layer in terms if _is_float8(layer)]:
        parts, weights, scales = zip(*joined, strict=True)
        total = float8_frozen.backward_product(rounded_rows(parts), weights, scales[0])
    others = ((d_output, _decoded(layer, columns)) for d_output, layer in terms if not _is_float8(layer))
    for factors in itertools.chain([thin] if thin else [], others):
        total = torch.mm(*factors) if total is None else total.addmm_(*factors)
    assert total is not None
    return total


def _is_float8(layer: Frozen) -> bool:
    return layer[1] is not None and layer[1].ndim == 0


def _decoded(layer: Frozen, columns: int) -> torch.Tensor:
    weight, scales = layer
    return weight if scales is None else dequantize(weight, scales, columns)
