"""The outputs of LoRA layers that read one input. Each thin product is added within the frozen weight's.

They are operators, or the compiler would take the sums out again and keep each decoded weight for backward. Unlike an
`autograd.Function`, an operator also lets it cache the traced block.
"""

from collections.abc import Sequence
from typing import Any

import torch

from llmft.kernels.cards import is_on_hopper
from llmft.kernels.frozen_products import Frozen, backward_product, dtype_of, forward_products
from llmft.kernels.normed import Normed, keep, kept
from llmft.kernels.operators import operator

# Only for such an output and such a rank does one pass over the gradient beat two.
WIDE, _THIN = 4096, 32


def adapted_products(
    rows: torch.Tensor,
    frozen: Sequence[Frozen],
    factors: Sequence[tuple[torch.Tensor, torch.Tensor]],
    normed: Normed | None = None,
) -> Sequence[torch.Tensor]:
    """`rows @ (weight + up @ down).T` for each layer's weight and its factors `down, up`."""
    weights, scales = map(list, zip(*frozen, strict=True))
    downs, ups = zip(*factors, strict=True)
    dtype = dtype_of(frozen[0])
    rows, down = rows.to(dtype), (torch.cat(downs) if len(downs) > 1 else downs[0]).to(dtype)
    # Outside the operator, which a recomputed block may leave out.
    low, narrow_ups = rows.detach() @ down.detach().T, [up.to(dtype) for up in ups]
    if torch.compiler.is_compiling():
        return _outputs(rows, down, low, narrow_ups, weights, scales)
    return _Uncompiled.apply(rows, down, low, *narrow_ups, *weights, *scales, normed)


def _products(
    rows: torch.Tensor,
    down: torch.Tensor,
    low: torch.Tensor,
    ups: list[torch.Tensor],
    weights: list[torch.Tensor],
    scales: list[torch.Tensor | None],
) -> list[torch.Tensor]:
    thins = [(part, up.T) for part, up in zip(_by_layer(low, ups), ups, strict=True)]
    return forward_products(rows, list(zip(weights, scales, strict=True)), thins)


_outputs = torch.library.custom_op("llmft::adapted_products", _products, mutates_args=())


@_outputs.register_fake
def _output_shapes(rows: torch.Tensor, down: Any, low: Any, ups: Any, *unused: Any) -> list[torch.Tensor]:
    return [rows.new_empty(rows.shape[0], up.shape[0]) for up in ups]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    rows, down, low, ups, weights, scales = inputs
    keep(ctx, None, rows, down, low, *ups, *weights, *scales)


def _backward(ctx: Any, d_outputs: list[torch.Tensor]) -> tuple[Any, ...]:
    (rows, down, low, *lists), count = kept(ctx), len(d_outputs)
    ups, weights, scales = _thirds(lists)
    d_lows, d_ups = zip(*map(thin_gradients, d_outputs, ups, _by_layer(low, ups)), strict=True)
    d_low = torch.cat(d_lows, 1) if count > 1 else d_lows[0]
    d_rows = input_gradient(d_low, down, d_outputs, weights, scales)
    # torch takes a list that holds a None for one constant.
    d_scales = None if any(own is None for own in scales) else [None] * count
    return d_rows, rows.summed_with(d_low), None, list(d_ups), [None] * count, d_scales


_outputs.register_autograd(_backward, setup_context=_remember)


class _Uncompiled(torch.autograd.Function):
    """As `_outputs`, whose lists take the host longer than its launches."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        rows, down, low, *lists, normed = inputs
        keep(ctx, normed, rows, down, low, *lists)
        return tuple(_products(rows, down, low, *_thirds(lists)))

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[Any, ...]:
        d_rows, d_down, _, d_ups, *_ = _backward(ctx, list(d_outputs))
        return d_rows, d_down, None, *d_ups, *[None] * (2 * len(d_ups) + 1)


def _thirds(lists: Sequence[Any]) -> list[Any]:
    count = len(lists) // 3
    return [list(lists[start : start + count]) for start in range(0, len(lists), count)]


@operator("adapted_products_backward", lambda d_low, down, *unused: d_low.new_empty(d_low.shape[0], down.shape[1]))
def input_gradient(
    d_low: torch.Tensor,
    down: torch.Tensor,
    d_outputs: list[torch.Tensor],
    weights: list[torch.Tensor],
    scales: list[torch.Tensor | None],
) -> torch.Tensor:
    return backward_product(d_outputs, list(zip(weights, scales, strict=True)), down.shape[1], (d_low, down))


def _by_layer(low: torch.Tensor, ups: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return low.split([up.shape[1] for up in ups], 1)


def thin_gradients(gradient: torch.Tensor, up: torch.Tensor, low: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if up.shape[0] >= WIDE and up.shape[1] <= _THIN and up.dtype != torch.float32 and is_on_hopper(up):
        return _in_one_pass(gradient, up, low)
    return gradient @ up, gradient.T @ low


@operator("thin_gradients", lambda gradient, up, low: (low.new_empty(low.shape), up.new_empty(up.shape)))
def _in_one_pass(gradient: torch.Tensor, up: torch.Tensor, low: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    from llmft.kernels import thin_gradients_triton

    return thin_gradients_triton.thin_gradients(gradient.contiguous(), up.contiguous(), low.contiguous())
