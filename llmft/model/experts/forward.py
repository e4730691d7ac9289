"""Sends each token through its experts in grouped products, with their adapters inside and no merged weight."""

from collections.abc import Mapping
from typing import Any

import torch

from llmft.hardware.precision import in_compute_dtype
from llmft.kernels.grouped_product import Factors, Stack, grouped_product, routes_of
from llmft.runtime import compat


def stack_names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def grouped_experts(
    layer: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    adapters: Mapping[str, Factors] | None = None,
    in_triton: bool = False,
) -> torch.Tensor:
    """For transformers' `ExpertsInterface`."""
    (first, second), adapters = stack_names(layer), adapters or {}
    routes, order = routes_of(top_k_index, layer.num_experts)
    states = in_compute_dtype(hidden_states)
    inner = grouped_product(states, routes, _stack(layer, first, states.dtype), adapters.get(first), True, in_triton)
    if layer.has_bias:
        inner = inner + _rows_of(getattr(layer, f"{first}_bias").to(states.dtype), top_k_index.flatten()[order])
    inner = compat.apply_gate(layer, inner) if layer.has_gate else layer.act_fn(inner)
    # Weighted here, so that the router's gradient does not need each expert's output kept.
    inner = (inner * top_k_weights.flatten().index_select(0, order).unsqueeze(1)).to(states.dtype)
    output = grouped_product(inner, routes, _stack(layer, second, states.dtype), adapters.get(second), False, in_triton)
    if layer.has_bias:
        shares = top_k_weights.new_zeros(states.shape[0], layer.num_experts).scatter_add(1, top_k_index, top_k_weights)
        output = output + shares.to(states.dtype) @ getattr(layer, f"{second}_bias").to(states.dtype)
    return output.to(hidden_states.dtype)


def _stack(layer: Any, name: str, dtype: torch.dtype) -> Stack:
    """A quantized one is a module."""
    own: Any = getattr(layer, name)
    layout = own.shape[2 if layer.is_transposed else 1], not layer.is_transposed
    return (
        Stack(own.to(dtype), None, *layout) if torch.is_tensor(own) else Stack(own.codes, own.scales.to(dtype), *layout)
    )


def _rows_of(bias: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    if not bias.requires_grad:
        return bias[experts]
    # An index's gradient would add thousands of rows to each expert's one by one, in 16 bits.
    return (experts.unsqueeze(1) == torch.arange(len(bias), device=bias.device)).to(bias.dtype) @ bias
