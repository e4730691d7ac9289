"""A recurrent layer's short causal convolution within each example of a packed row, with its activation."""

from typing import Any

import torch
from torch import nn


def convolution(
    rows: torch.Tensor, weight: torch.Tensor, bias: Any, positions: torch.Tensor, dilation: int, has_silu: bool
) -> torch.Tensor:
    """Of `[tokens, channels]`, by a weight of `[channels, taps]`. `positions` are the tokens' within their examples."""
    weight = weight.float()
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias.float()
    return _forward(rows.contiguous(), weight, bias, positions, dilation, has_silu)


def plain_convolution(
    rows: torch.Tensor, weight: torch.Tensor, bias: Any, positions: torch.Tensor, dilation: int, has_silu: bool
) -> torch.Tensor:
    """The same in torch's own operators."""
    total = rows * weight[:, -1].float() + (0 if bias is None else bias)
    for back in range(1, weight.shape[1]):
        earlier = nn.functional.pad(rows, (0, 0, back * dilation, 0))[: rows.shape[0]]
        total = total + torch.where(back * dilation <= positions[:, None], earlier, 0) * weight[:, -1 - back].float()
    return (nn.functional.silu(total) if has_silu else total).to(rows.dtype)


@torch.library.custom_op("llmft::convolution", mutates_args=())
def _forward(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, positions: torch.Tensor, dilation: int, has_silu: bool
) -> torch.Tensor:
    from llmft.kernels import convolution_triton

    return convolution_triton.forward(
        [each.contiguous() for each in (rows, weight, bias, positions)], dilation, has_silu
    )


@_forward.register_fake
def _output_shape(rows: torch.Tensor, *unused: Any) -> torch.Tensor:
    return rows.new_empty(rows.shape)


@torch.library.custom_op("llmft::convolution_backward", mutates_args=())
def _gradients(tensors: list[torch.Tensor], dilation: int, has_silu: bool) -> list[torch.Tensor]:
    from llmft.kernels import convolution_triton

    return convolution_triton.gradients([each.contiguous() for each in tensors], dilation, has_silu)


@_gradients.register_fake
def _gradient_shapes(tensors: list[torch.Tensor], *unused: Any) -> list[torch.Tensor]:
    return [each.new_empty(each.shape) for each in tensors[:3]]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.settings = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_gradients([*ctx.saved_tensors, d_output], *ctx.settings), None, None, None


_forward.register_autograd(_backward, setup_context=_remember)
