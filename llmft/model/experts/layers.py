"""Finds the layers of stacked experts, and gives them our grouped products where those equal their own loop."""

import contextlib
import copy
import functools
import inspect
from typing import Any

import torch
from torch import nn

from llmft.model.experts.forward import grouped_experts, stack_names
from llmft.runtime import compat

_GROUPED, _IN_TRITON = "llmft_grouped", "llmft_grouped_in_triton"
_WIDTH, _INNER, _TOKENS = 6, 5, 7


def has_stacked_experts(model: nn.Module) -> bool:
    return any("expert" in name and weight.ndim == 3 for name, weight in model.named_parameters())


def grouped_layers(model: nn.Module) -> dict[str, Any]:
    """Those of transformers' experts interface, by name. None unless our products are right for all of them."""
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "is_transposed")}
    return layers if all(map(_equals_own_loop, {type(layer): layer for layer in layers.values()}.values())) else {}


def use_grouped_products(model: Any) -> None:
    if grouped_layers(model):
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register(_GROUPED, grouped_experts)
        ExpertsInterface.register(_IN_TRITON, functools.partial(grouped_experts, in_triton=True))
        model.set_experts_implementation(_GROUPED)


def use_triton_products(model: Any) -> None:
    model.set_experts_implementation(_IN_TRITON)


def uses_grouped_products(model: Any) -> bool:
    return compat.experts_of(model) in (_GROUPED, _IN_TRITON)


@torch.no_grad()
def _equals_own_loop(layer: Any) -> bool:
    """On a copy with small weights, in fp32. So the verdict is sharp, and the same on every rank."""
    # A layer of another make may raise anything.
    with contextlib.suppress(Exception), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        (first, second), count, inner = stack_names(layer), layer.num_experts, _INNER * (1 + layer.has_gate)
        shapes: dict[str, Any] = {first: (inner, _WIDTH), second: (_WIDTH, _INNER)}
        shapes = {name: shape[::-1] if layer.is_transposed else shape for name, shape in shapes.items()}
        shapes |= {f"{first}_bias": [inner], f"{second}_bias": [_WIDTH]}
        small = {id(own): nn.Parameter(torch.randn(count, *shapes[name])) for name, own in layer.named_parameters()}
        stand_in = copy.deepcopy(layer, {id(layer.config): layer.config, **small})
        weights, experts = torch.rand(_TOKENS, count).topk(min(2, count))
        inputs = torch.randn(_TOKENS, _WIDTH), experts, weights
        own = inspect.unwrap(type(layer).forward)(stand_in, *inputs)
        return torch.allclose(grouped_experts(stand_in, *inputs), own, rtol=1e-4, atol=1e-4)
    return False
