"""Gives every expert of a block a gradient, even one that no token was routed to.

FSDP reduces only the gradients that exist, so ranks that use different experts would exchange different tensors.
"""

from typing import Any

import torch
from torch import nn


def give_idle_experts_gradients(block: nn.Module) -> None:
    """Does nothing unless the block keeps modules in a list of its own, as it does where each expert is one."""
    # peft's layers keep their adapter in dictionaries too, and always use it.
    owners = (module for module in block.modules() if not hasattr(module, "adapter_layer_names"))
    if not any(isinstance(part, nn.ModuleList | nn.ModuleDict) for owner in owners for part in owner.children()):
        return

    def attach(module: nn.Module, inputs: Any, output: Any) -> Any:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        if isinstance(output, torch.Tensor):
            return _WithZeroGradients.apply(output, *weights)
        return type(output)([_WithZeroGradients.apply(output[0], *weights), *output[1:]])

    block.register_forward_hook(attach)


class _WithZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.layouts = [(weight.shape, weight.dtype) for weight in weights]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.layouts)
