"""Our own attention kernels as an operator that autograd and the compiler know.

On Hopper they beat torch's flash kernel, which was written for Ampere and starts each example with as many programs as
the longest one needs. They also take what it cannot: sinks and soft caps.
"""

from collections.abc import Sequence
from typing import Any

import torch

from llmft.kernels.cards import is_on_hopper

TILE = 128
_HEAD_SIZES = (64, 128, 256, 512)
_AMPERE = 8


def can_take(query: torch.Tensor, value: torch.Tensor) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or query.numel() > torch.iinfo(torch.int32).max:
        return False
    is_known_size = query.shape[-1] in _HEAD_SIZES and query.shape[-1] == value.shape[-1]
    return is_known_size and torch.cuda.get_device_capability(query.device)[0] >= _AMPERE


def beats_flash(query: torch.Tensor) -> bool:
    """Only where the kernels were tuned and found faster."""
    return is_on_hopper(query)


def tiles_of(lengths: Sequence[int], device: torch.device, query_lengths: Sequence[int] | None = None) -> torch.Tensor:
    """Tiles start with their example, so that its result does not depend on its place in the row.

    With `query_lengths`, only so many of each example's last tokens have queries.
    """
    tiles, start, query_end = [], 0, 0
    for length, count in zip(lengths, query_lengths or lengths, strict=True):
        query_end += count
        tiles += [(start, length, first, query_end - length, length - count) for first in range(0, length, TILE)]
        start += length
    # A second tile changes nothing, and spares a row of one tile a compiled graph of its own.
    tiles += [(0, 0, 0, 0, 0)] * (len(tiles) == 1)
    return torch.tensor(tiles, dtype=torch.int32).to(device, non_blocking=True)


def tiled_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    tiles: torch.Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention within each example of `[tokens, heads, head size]` tensors. Each head may have a sink."""
    return _attend(query, key, value, None if sinks is None else sinks.float(), tiles, scale, window, softcap)[0]


@torch.library.custom_op("llmft::tiled_attention", mutates_args=())
def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    tiles: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    from llmft.kernels import attention_triton

    states = [tensor.contiguous() for tensor in (query, key, value)]
    return attention_triton.attend(states, sinks, tiles, TILE, scale, window, softcap)


@_attend.register_fake
def _output_shapes(query: torch.Tensor, *unused: Any) -> Any:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@torch.library.custom_op("llmft::tiled_attention_backward", mutates_args=())
def _gradients(
    tensors: Sequence[torch.Tensor],
    sinks: torch.Tensor | None,
    tiles: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    from llmft.kernels import attention_triton

    saved = [tensor.contiguous() for tensor in tensors]
    return attention_triton.gradients(saved, sinks, tiles, TILE, scale, window, softcap)


@_gradients.register_fake
def _gradient_shapes(tensors: Sequence[torch.Tensor], *unused: Any) -> Any:
    return *(states.new_empty(states.shape) for states in tensors[1:4]), tensors[5].new_empty(tensors[5].shape[0])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.scoring = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])


def _backward(ctx: Any, d_output: torch.Tensor, unused: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    *saved, sinks, tiles = ctx.saved_tensors
    *d_states, d_sinks = _gradients([d_output, *saved], sinks, tiles, *ctx.scoring)
    return *d_states, None if sinks is None else d_sinks, None, None, None, None


_attend.register_autograd(_backward, setup_context=_remember)
