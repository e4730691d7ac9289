"""Our own attention kernels as an operator that autograd and the compiler know.

On Hopper they beat torch's flash kernel, which was written for Ampere and starts each example with as many programs as
the longest one needs.
"""

from collections.abc import Sequence
from typing import Any

import torch

TILE = 128
_HEAD_SIZES = (64, 128)
_HOPPER = 9


def suits(query: torch.Tensor) -> bool:
    """Only where the kernels were tuned and found faster. The flash kernel must be possible too."""
    is_hopper = torch.cuda.get_device_capability(query.device)[0] == _HOPPER
    return is_hopper and query.shape[-1] in _HEAD_SIZES and query.numel() <= torch.iinfo(torch.int32).max


def tiles_of(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    """Tiles start with their example, so that its result does not depend on its place in the row."""
    tiles, start = [], 0
    for length in lengths:
        tiles += [(start, length, first) for first in range(0, length, TILE)]
        start += length
    # A second tile changes nothing, and spares a row of one tile a compiled graph of its own.
    tiles += [(0, 0, 0)] * (len(tiles) == 1)
    return torch.tensor(tiles, dtype=torch.int32).to(device, non_blocking=True)


def tiled_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Causal attention within each example of `[tokens, heads, head size]` tensors."""
    return _attend(query, key, value, tiles, query.shape[-1] ** -0.5 if scale is None else scale)[0]


@torch.library.custom_op("llmft::tiled_attention", mutates_args=())
def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    from llmft.kernels import attention_triton

    return attention_triton.attend(query.contiguous(), key.contiguous(), value.contiguous(), tiles, TILE, scale)


@_attend.register_fake
def _output_shapes(query: torch.Tensor, *unused: Any) -> Any:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@torch.library.custom_op("llmft::tiled_attention_backward", mutates_args=())
def _gradients(
    tensors: Sequence[torch.Tensor], tiles: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    from llmft.kernels import attention_triton

    d_output, query, key, value, output, normalizer = (tensor.contiguous() for tensor in tensors)
    return attention_triton.gradients(d_output, query, key, value, output, normalizer, tiles, TILE, scale)


@_gradients.register_fake
def _gradient_shapes(tensors: Sequence[torch.Tensor], *unused: Any) -> Any:
    return tuple(states.new_empty(states.shape) for states in tensors[1:4])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    *states, tiles, ctx.scale = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*states, *output, tiles)


def _backward(ctx: Any, d_output: torch.Tensor, unused: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    *saved, tiles = ctx.saved_tensors
    return *_gradients([d_output, *saved], tiles, ctx.scale), None, None


_attend.register_autograd(_backward, setup_context=_remember)
