"""Sends each token through its experts in grouped products, with their adapters beside them and no merged weight."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from llmft.hardware.precision import in_compute_dtype
from llmft.kernels.grouped_product import grouped_product
from llmft.runtime import compat

Factors = tuple[torch.Tensor, torch.Tensor]
"""An adapter's, as `[experts, rank, inputs]` and `[experts, rank, outputs]`, with its scale."""


def stack_names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def grouped_experts(
    layer: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    adapters: Mapping[str, Factors] | None = None,
) -> torch.Tensor:
    """For transformers' `ExpertsInterface`. A quantized stack is a module, which multiplies by itself."""
    tokens, chosen = top_k_index.shape
    experts, order = top_k_index.flatten().sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    ends = torch.searchsorted(experts, torch.arange(layer.num_experts, device=order.device), right=True, out_int32=True)

    def product(name: str, states: torch.Tensor) -> torch.Tensor:
        stack, dtype, transposes = getattr(layer, name), states.dtype, not layer.is_transposed
        if isinstance(stack, nn.Module):
            output = stack(states, ends, transposes)
        else:
            output = grouped_product(states, stack.to(dtype), ends, transposes)
        if adapters and name in adapters:
            down, up = (factor.to(dtype) for factor in adapters[name])
            output = output + grouped_product(grouped_product(states, down, ends, True), up, ends, False)
        return output + _rows_of(getattr(layer, f"{name}_bias").to(dtype), experts) if layer.has_bias else output

    first, second = stack_names(layer)
    states = _Reordered.apply(in_compute_dtype(hidden_states), order // chosen, places, chosen)
    inner = product(first, states)
    inner = compat.apply_gate(layer, inner) if layer.has_gate else layer.act_fn(inner)
    outputs = _Reordered.apply(product(second, inner.to(states.dtype)), places, order, 1)
    return (outputs.view(tokens, chosen, -1) * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _rows_of(bias: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    if not bias.requires_grad:
        return bias[experts]
    # An index's gradient would add thousands of rows to each expert's one by one, in 16 bits.
    return (experts.unsqueeze(1) == torch.arange(len(bias), device=bias.device)).to(bias.dtype) @ bias


class _Reordered(torch.autograd.Function):
    """`rows[index]`, where `places` says where each row's `copies` went. Backward needs no atomic sums."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, index: torch.Tensor, places: torch.Tensor, copies: int) -> torch.Tensor:
        ctx.save_for_backward(places)
        ctx.copies = copies
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gathered = gradient.index_select(0, *ctx.saved_tensors)
        return gathered if ctx.copies == 1 else gathered.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None
