"""Multiplies each run of rows by a matrix of its own. Operators of ours, so that the compiler leaves the strides alone.

`ends` has the row at which each run ends.
"""

from typing import Any

import torch
from torch import nn

# torch's kernel takes only rows of a multiple of this many bytes.
_ALIGNMENT = 16


def multiply(states: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, transposes: bool) -> torch.Tensor:
    """Without a gradient. `stack` is `[runs, inputs, outputs]`, or the other way round if it `transposes`."""
    outputs = stack.shape[1 if transposes else 2]
    stack = _aligned(stack, dims=2)
    product = nn.functional.grouped_mm(_aligned(states), stack.mT if transposes else stack, offs=ends)
    return product[:, :outputs].contiguous()


def _aligned(tensor: torch.Tensor, dims: int = 1) -> torch.Tensor:
    spare = [-size % (_ALIGNMENT // tensor.itemsize) for size in reversed(tensor.shape[-dims:])]
    padded = nn.functional.pad(tensor, [side for count in spare for side in (0, count)]) if any(spare) else tensor
    return padded.contiguous()


grouped_product = torch.library.custom_op("llmft::grouped_product", multiply, mutates_args=())


@grouped_product.register_fake
def _product_shape(states: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, transposes: bool) -> torch.Tensor:
    return states.new_empty(states.shape[0], stack.shape[1 if transposes else 2])


@torch.library.custom_op("llmft::grouped_outer_product", mutates_args=())
def _outer_product(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    product = nn.functional.grouped_mm(_aligned(left).T, _aligned(right), offs=ends)
    return product[:, : left.shape[1], : right.shape[1]].contiguous()


@_outer_product.register_fake
def _outer_shape(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    states, stack, ends, ctx.transposes = inputs
    ctx.save_for_backward(states if stack.requires_grad else None, stack, ends)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    states, stack, ends = ctx.saved_tensors
    d_states = grouped_product(gradient, stack, ends, not ctx.transposes) if ctx.needs_input_grad[0] else None
    sides = (gradient, states) if ctx.transposes else (states, gradient)
    return d_states, None if states is None else _outer_product(*sides, ends), None, None


grouped_product.register_autograd(_backward, setup_context=_remember)
