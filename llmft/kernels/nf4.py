"""QLoRA's 4-bit NormalFloat, as plain tensors that shard by rows on any world size.

Each run of `BLOCK` values within a row has its largest size as its scale, and each value the nearest of 16 levels.
torchao's tensor for this shards only where its blocks divide by the world size, and does not run on the stock stack.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from llmft.runtime import first_line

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
def product(
    states: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, columns: int, transposes: bool
) -> torch.Tensor:
    weight = dequantize(codes, scales, columns)
    return states @ (weight.T if transposes else weight)


@product.register_fake
def _shape(states: torch.Tensor, codes: torch.Tensor, scales: Any, columns: int, transposes: bool) -> torch.Tensor:
    return states.new_empty(*states.shape[:-1], codes.shape[0] if transposes else columns)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, *weight, ctx.columns, ctx.transposes = inputs
    ctx.save_for_backward(*weight)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return product(gradient, *ctx.saved_tensors, ctx.columns, not ctx.transposes), None, None, None, None


product.register_autograd(_backward, setup_context=_remember)
