"""Frozen linear layers and stacks of experts in NF4."""

from collections.abc import Iterable

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from llmft.kernels.nf4 import dequantize, product, quantize
from llmft.model.experts.forward import stack_names
from llmft.runtime import ConfigError


class NF4Linear(nn.Module):
    gathered_as_stored = ("codes",)

    def __init__(self, layer: nn.Linear | Conv1D, device: torch.device):
        super().__init__()
        self.is_conv1d = isinstance(layer, Conv1D)
        weight = layer.weight.detach().T if self.is_conv1d else layer.weight.detach()
        self.out_features: int = weight.shape[0]
        self.in_features: int = weight.shape[1]
        self.codes, self.scales = (nn.Parameter(part, requires_grad=False) for part in quantize(weight, device))
        self.bias = layer.bias

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        output = product(states.to(self.scales.dtype), self.codes, self.scales, self.in_features, True)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    @property
    def weight(self) -> torch.Tensor:
        """For the models that read a layer's weight in place of calling it."""
        return self.decoded(self.codes, self.scales)

    def decoded(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """In the layout of the layer that this one replaces."""
        weight = dequantize(codes, scales, self.in_features)
        return weight.T if self.is_conv1d else weight


class NF4Stack(nn.Module):
    """Stands in for a stack of experts' weights. Its rows are those of all the matrices, as they are stored."""

    gathered_as_stored = ("codes",)

    def __init__(self, stack: torch.Tensor, device: torch.device):
        super().__init__()
        self.shape = tuple(stack.shape)
        parts = quantize(stack.detach().flatten(0, 1), device)
        self.codes, self.scales = (nn.Parameter(part, requires_grad=False) for part in parts)

    def decoded(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return dequantize(codes, scales, self.shape[2]).unflatten(0, self.shape[:2])


def quantize_blocks(blocks: Iterable[nn.Module], experts: Iterable[nn.Module], device: torch.device) -> None:
    for layer in experts:
        for name in stack_names(layer):
            if not (stack := getattr(layer, name)).requires_grad:
                delattr(layer, name)
                layer.add_module(name, NF4Stack(stack, device))
    frozen = [
        (block, name)
        for block in blocks
        for name, layer in block.named_modules()
        if _is_plain_linear(layer) and not layer.weight.requires_grad
    ]
    if not frozen:
        raise ConfigError("model.quantization: the model's blocks have no frozen linear layer to quantize; remove it.")
    for block, name in frozen:
        block.set_submodule(name, NF4Linear(block.get_submodule(name), device))  # type: ignore[arg-type]


def _is_plain_linear(layer: nn.Module) -> bool:
    """Falcon's subclass is one. A router's, which goes on to pick experts, is not."""
    if type(layer) in (nn.Linear, Conv1D):
        return True
    if not isinstance(layer, nn.Linear):
        return False
    states, weight = torch.tensor([[1.0, -2.0]]), torch.tensor([[3.0, 5.0], [7.0, -11.0], [13.0, 17.0]])
    weights = {"weight": weight} | ({} if layer.bias is None else {"bias": weight[:, 0]})
    try:
        return torch.equal(torch.func.functional_call(layer, weights, states), nn.functional.linear(states, **weights))
    # It may want other sizes or more arguments, or return several tensors.
    except Exception:
        return False
