"""Multiplies each token by the matrices of its experts, and by their adapters' factors.

Between an expert's two products there is a row for each choice of each token, sorted by expert. The first product
`spreads` the tokens to those rows, and the second sums each token's rows again. Each one's gradient does the reverse.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from llmft.kernels.nf4 import dequantize

# Kernels take only rows of a multiple of this many bytes.
_ALIGNMENT = 16

Factors = tuple[torch.Tensor, torch.Tensor]
"""An adapter's, as `[experts, rank, inputs]` and `[experts, rank, outputs]`, with its scale."""


class Routes(NamedTuple):
    ends: torch.Tensor
    """The row at which each expert's run ends."""
    tokens: torch.Tensor
    """Each row's token."""
    places: torch.Tensor
    """Each token's rows."""


class Stack(NamedTuple):
    values: torch.Tensor
    """`[experts, inputs, outputs]`, or the other way round if it `transposes`. With `scales`, its NF4 codes."""
    scales: torch.Tensor | None
    outputs: int
    transposes: bool


def routes_of(chosen: torch.Tensor, experts: int) -> tuple[Routes, torch.Tensor]:
    """For each token's `chosen` experts. With it comes the order that sorts them."""
    # A radix sort takes a pass for each byte.
    numbers, order = chosen.flatten().to(torch.int16).sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    ends = torch.searchsorted(numbers, torch.arange(experts, device=order.device).to(numbers), right=True)
    return Routes(ends.int(), order // chosen.shape[1], places.view(chosen.shape)), order


def grouped_product(
    states: torch.Tensor, routes: Routes, stack: Stack, adapter: Factors | None, spreads: bool, in_triton: bool
) -> torch.Tensor:
    down, up = (None, None) if adapter is None else (factor.to(states.dtype).contiguous() for factor in adapter)
    is_aligned = not any(size * states.itemsize % _ALIGNMENT for size in (states.shape[1], stack.outputs))
    return _Product.apply(states, down, up, *stack, *routes, spreads, in_triton and is_aligned)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: torch.Tensor,
        down: Any,
        up: Any,
        values: torch.Tensor,
        scales: Any,
        outputs: int,
        transposes: bool,
        ends: torch.Tensor,
        tokens: torch.Tensor,
        places: torch.Tensor,
        spreads: bool,
        in_triton: bool,
    ) -> torch.Tensor:
        stack, routes = Stack(values, scales, outputs, transposes), Routes(ends, tokens, places)
        output, low = _through(states, routes, stack, down, up, spreads, in_triton)
        ctx.settings = states.shape[1], transposes, spreads, in_triton
        ctx.save_for_backward(states, low, down, up, values, scales, *routes)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states, low, down, up, values, scales, ends, tokens, places = ctx.saved_tensors
        inputs, transposes, spreads, in_triton = ctx.settings
        stack, routes = Stack(values, scales, inputs, not transposes), Routes(ends, tokens, places)
        d_states, d_low = _through(gradient, routes, stack, up, down, not spreads, in_triton)
        d_down = d_up = d_values = None
        if low is not None:
            d_down = _outer_product(d_low, states, tokens if spreads else None, ends, in_triton)
            d_up = _outer_product(low, gradient, None if spreads else tokens, ends, in_triton)
        if ctx.needs_input_grad[3]:
            sides = (states[tokens], gradient) if spreads else (states, gradient[tokens])
            d_values = _outer_product(*(sides[::-1] if transposes else sides), None, ends, False)
        return d_states, d_down, d_up, d_values, *[None] * 8


def _through(
    rows: torch.Tensor, routes: Routes, stack: Stack, first: Any, second: Any, spreads: bool, in_triton: bool
) -> tuple[torch.Tensor, Any]:
    """The output, and the thin product with the adapter's `first` factor."""
    index, low = routes.tokens if spreads else None, None
    if spreads and not in_triton:
        rows, index = rows[index], None
    if first is not None:
        low = _multiply(rows, index, None, routes.ends, first, None, first.shape[1], True, None, None, in_triton)
    return _multiply(rows, index, None if spreads else routes.places, routes.ends, *stack, low, second, in_triton), low


# Operators of ours, so that the compiler leaves the strides alone, and keeps no decoded stack for backward.
@torch.library.custom_op("llmft::grouped_product", mutates_args=())
def _multiply(
    rows: torch.Tensor,
    index: torch.Tensor | None,
    places: torch.Tensor | None,
    ends: torch.Tensor,
    stack: torch.Tensor,
    scales: torch.Tensor | None,
    outputs: int,
    transposes: bool,
    low: torch.Tensor | None,
    thin: torch.Tensor | None,
    in_triton: bool,
) -> torch.Tensor:
    """`rows[index] @ stack + low @ thin`, run by run. With `places`, the sum of those rows for each token."""
    if scales is not None:
        stack = dequantize(stack, scales, rows.shape[1] if transposes else outputs).unflatten(0, (len(ends), -1))
    if in_triton:
        from llmft.kernels import grouped_triton

        product = grouped_triton.multiply(rows.contiguous(), index, ends, stack.contiguous(), transposes, low, thin)
        return product if places is None else grouped_triton.sum_rows(product, places.contiguous())
    stack = _aligned(stack, dims=2)
    product = nn.functional.grouped_mm(_aligned(rows), stack.mT if transposes else stack, offs=ends)
    if low is not None and thin is not None:
        product += nn.functional.grouped_mm(_aligned(low), _aligned(thin, dims=2), offs=ends)
    return product[:, :outputs].contiguous() if places is None else product[places, :outputs].sum(1, dtype=rows.dtype)


@_multiply.register_fake
def _product_shape(
    rows: Any, index: Any, places: Any, ends: Any, stack: Any, scales: Any, outputs: int, *rest: Any
) -> Any:
    return rows.new_empty(next(each for each in (places, index, rows) if each is not None).shape[0], outputs)


@torch.library.custom_op("llmft::grouped_outer_product", mutates_args=())
def _outer_product(
    left: torch.Tensor, right: torch.Tensor, index: torch.Tensor | None, ends: torch.Tensor, in_triton: bool
) -> torch.Tensor:
    """`left.T @ right[index]` for each run."""
    if in_triton:
        from llmft.kernels import grouped_triton

        return grouped_triton.outer_product(left.contiguous(), right.contiguous(), index, ends)
    product = nn.functional.grouped_mm(_aligned(left).T, _aligned(right if index is None else right[index]), offs=ends)
    return product[:, : left.shape[1], : right.shape[1]].contiguous()


@_outer_product.register_fake
def _outer_shape(left: torch.Tensor, right: torch.Tensor, index: Any, ends: torch.Tensor, *rest: Any) -> torch.Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _aligned(tensor: torch.Tensor, dims: int = 1) -> torch.Tensor:
    spare = [-size % (_ALIGNMENT // tensor.itemsize) for size in reversed(tensor.shape[-dims:])]
    padded = nn.functional.pad(tensor, [side for count in spare for side in (0, count)]) if any(spare) else tensor
    return padded.contiguous()
