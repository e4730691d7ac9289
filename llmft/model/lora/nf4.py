"""Frozen linear layers and experts in QLoRA's 4-bit NormalFloat, as plain tensors that shard by rows on any world size.

Each run of `BLOCK` values within a row has its largest size as its scale, and each value the nearest of 16 levels.
torchao's tensor for this shards only where its blocks divide by the world size, and does not run on the stock stack.
"""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from llmft.kernels.grouped_product import multiply
from llmft.model.experts.forward import stack_names
from llmft.runtime import ConfigError, first_line

BLOCK = 64
_VALUES_AT_ONCE = 2**24
# The share of a normal distribution below the largest level, from the QLoRA paper.
_LAST_QUANTILE = 1 - (1 / 30 + 1 / 32) / 2

Decoder = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@functools.cache
def levels(device: torch.device) -> torch.Tensor:
    """Quantiles of a normal distribution within -1 and 1: seven below zero, zero itself, and eight above."""
    below, above = (
        torch.special.ndtri(torch.linspace(0.5, _LAST_QUANTILE, count, dtype=torch.float64, device="cpu"))
        for count in (8, 9)
    )
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float().to(device)


def quantize(weight: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, two to a byte, and the scales. It computes on `device`, and the results lie where `weight` does.

    FSDP shards only floats, and its copy of 16-bit ones goes through fp32, which changes each that reads as NaN. So the
    codes' bytes are viewed as fp64: no run computes in that, and FSDP gathers weights of unlike types as plain bytes.
    """
    blocks = -(-weight.shape[1] // BLOCK)
    codes = weight.new_empty(len(weight), blocks * BLOCK // 2, dtype=torch.uint8)
    scales = weight.new_empty(len(weight), blocks)
    count = max(1, _VALUES_AT_ONCE // weight.shape[1])
    for start in range(0, 0 if weight.is_meta else len(weight), count):
        rows = slice(start, start + count)
        values = nn.functional.pad(weight[rows].to(device).float(), (0, -weight.shape[1] % BLOCK))
        values, table = values.unflatten(1, (blocks, BLOCK)), levels(device)
        sizes = values.abs().amax(-1, keepdim=True)
        nearest = torch.bucketize(values / sizes.clamp(min=1e-30), (table[1:] + table[:-1]) / 2, out_int32=True)
        codes[rows] = (nearest[..., ::2] * 16 + nearest[..., 1::2]).flatten(1).to(torch.uint8)
        scales[rows] = sizes.squeeze(-1)
    return codes.view(torch.float64), scales


def dequantize(codes: torch.Tensor, scales: torch.Tensor, columns: int) -> torch.Tensor:
    decode = fastest_decoder(codes.device)
    return decode(codes.view(torch.uint8), scales, levels(codes.device))[:, :columns]


def decode_in_torch(codes: torch.Tensor, scales: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    values = nn.functional.embedding(codes.int(), torch.cartesian_prod(table, table)).view(*scales.shape, BLOCK)
    return values.mul_(scales.unsqueeze(-1)).flatten(1).to(scales.dtype)


@functools.cache
def fastest_decoder(device: torch.device) -> Decoder:
    if device.type != "cuda":
        return decode_in_torch
    try:
        from llmft.kernels.nf4_triton import decode_in_triton

        codes = torch.zeros(1, BLOCK // 2, dtype=torch.uint8, device=device)
        decode_in_triton(codes, torch.ones(1, 1, device=device), levels(device))
    # Triton may be missing, or lack a C compiler, or not know the card.
    except Exception as error:
        warnings.warn(f"nf4 runs without its fast kernel, as Triton failed: {first_line(error)}.", stacklevel=1)
        return decode_in_torch
    return decode_in_triton


# An operator of its own, or autograd and the compiler would keep each decoded weight for backward.
@torch.library.custom_op("llmft::nf4_product", mutates_args=())
def _product(
    states: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    ends: torch.Tensor | None,
    columns: int,
    transposes: bool,
) -> torch.Tensor:
    """With `ends`, the weight is a stack, and each run of the states has a matrix of its own."""
    weight = dequantize(codes, scales, columns)
    if ends is not None:
        return multiply(states, weight.unflatten(0, (len(ends), -1)), ends, transposes)
    return states @ (weight.T if transposes else weight)


@_product.register_fake
def _shape(states: torch.Tensor, codes: torch.Tensor, scales: Any, ends: Any, columns: int, transposes: bool) -> Any:
    rows = codes.shape[0] // (1 if ends is None else ends.shape[0])
    return states.new_empty(*states.shape[:-1], rows if transposes else columns)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, *weight, ctx.columns, ctx.transposes = inputs
    ctx.save_for_backward(*weight)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _product(gradient, *ctx.saved_tensors, ctx.columns, not ctx.transposes), None, None, None, None, None


_product.register_autograd(_backward, setup_context=_remember)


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
        output = _product(states.to(self.scales.dtype), self.codes, self.scales, None, self.in_features, True)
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

    def forward(self, states: torch.Tensor, ends: torch.Tensor, transposes: bool) -> torch.Tensor:
        return _product(states.to(self.scales.dtype), self.codes, self.scales, ends, self.shape[2], transposes)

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
