"""Our own attention kernels as an operator that autograd and the compiler know.

On Hopper they beat torch's flash kernel, which was written for Ampere and starts each example with as many programs as
the longest one needs. They also take what it cannot: sinks and soft caps. On a long example cuDNN's kernel is
faster still, and repays the time that it takes to plan for each new length.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from llmft.kernels.cards import is_on_hopper
from llmft.kernels.operators import operator
from llmft.runtime import compat

TILE, LONG = 128, 32768
_HEAD_SIZES = (64, 128, 256, 512)
_AMPERE = 8


class Tiles(NamedTuple):
    table: torch.Tensor
    """Those of the `long_examples` come last, after the others by length. The kernels take them from the end."""
    long_examples: torch.Tensor
    """On the host: each one's first query, first key and length."""


def can_take(query: torch.Tensor, value: torch.Tensor) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or query.numel() > torch.iinfo(torch.int32).max:
        return False
    is_known_size = query.shape[-1] in _HEAD_SIZES and query.shape[-1] == value.shape[-1]
    return is_known_size and torch.cuda.get_device_capability(query.device)[0] >= _AMPERE


def tiles_of(
    lengths: Sequence[int], device: torch.device, query_lengths: Sequence[int] | None = None, long: int = LONG
) -> Tiles:
    """Tiles start with their example, so that its result does not depend on its place in the row.

    With `query_lengths`, only so many of each example's last tokens have queries.
    """
    short_tiles, long_tiles, start, query_end = list[tuple](), list[tuple](), 0, 0
    # A row that changes nothing spares a table of one row, or of none, a compiled graph of its own.
    long_examples = [(0, 0, 0)] * 2
    for length, count in zip(lengths, query_lengths or lengths, strict=True):
        query_end += count
        tiles = long_tiles if length == count >= long else short_tiles
        long_examples += [(query_end - length, start, length)] * (tiles is long_tiles)
        tiles += [(start, length, first, query_end - length, length - count) for first in range(0, length, TILE)]
        start += length
    short_tiles.sort(key=lambda tile: tile[1])
    table = torch.tensor(short_tiles + [(0, 0, 0, 0, 0)] * (len(short_tiles) < 2) + long_tiles, dtype=torch.int32)
    return Tiles(table.to(device, non_blocking=True), torch.tensor(long_examples))


def tiled_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    tiles: Tiles,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention within each example of `[tokens, heads, head size]` tensors. Each head may have a sink."""
    return _attend(query, key, value, None if sinks is None else sinks.float(), *tiles, scale, window, softcap)[0]


@torch.library.custom_op("llmft::tiled_attention", mutates_args=())
def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    tiles: torch.Tensor,
    long_examples: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    from llmft.kernels import attention_triton

    states = [tensor.contiguous() for tensor in (query, key, value)]
    tiles, spans = _split(tiles, long_examples, query, sinks, window, softcap)
    output, normalizer = attention_triton.attend(states, sinks, tiles, TILE, scale, window, softcap)
    for queries, keys in spans:
        own, sums = compat.cudnn_attention(list(map(_by_head, states, (queries, keys, keys))), scale)
        _by_head(output, queries).copy_(own)
        normalizer[:, queries] = sums.view(len(normalizer), -1)
    return output, normalizer


def _split(
    tiles: torch.Tensor, long_examples: torch.Tensor, query: torch.Tensor, *scoring: Any
) -> tuple[torch.Tensor, list[tuple[slice, slice]]]:
    """The tiles for our kernels, and the queries and keys of each example that cuDNN takes."""
    rows = long_examples.tolist()[2:]
    if not rows or any(each is not None for each in scoring) or not is_on_hopper(query) or query.shape[2] > 128:
        return tiles, []
    count = len(tiles) - sum(-(-length // TILE) for *_, length in rows)
    return tiles[:count], [(slice(query, query + length), slice(key, key + length)) for query, key, length in rows]


def _by_head(states: torch.Tensor, tokens: slice) -> torch.Tensor:
    return states[tokens].unsqueeze(0).transpose(1, 2)


@_attend.register_fake
def _output_shapes(query: torch.Tensor, *unused: Any) -> Any:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _gradient_shapes(tensors: Sequence[torch.Tensor], *unused: Any) -> Any:
    return *(states.new_empty(states.shape) for states in tensors[1:4]), tensors[5].new_empty(tensors[5].shape[0])


@operator("tiled_attention_backward", _gradient_shapes)
def _gradients(
    tensors: Sequence[torch.Tensor],
    sinks: torch.Tensor | None,
    tiles: torch.Tensor,
    long_examples: torch.Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    from llmft.kernels import attention_triton

    saved = [tensor.contiguous() for tensor in tensors]
    tiles, spans = _split(tiles, long_examples, saved[1], sinks, window, softcap)
    gradients = attention_triton.gradients(saved, sinks, tiles, TILE, scale, window, softcap)
    for queries, keys in spans:
        own = [
            *map(_by_head, saved, (queries, queries, keys, keys, queries)),
            saved[5][None, :, queries, None].contiguous(),
        ]
        for whole, tokens, part in zip(
            gradients, (queries, keys, keys), compat.cudnn_attention_gradients(own, scale), strict=False
        ):
            _by_head(whole, tokens).copy_(part)
    return gradients


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.scoring = inputs[6:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])


def _backward(ctx: Any, d_output: torch.Tensor, unused: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    *saved, sinks, tiles, long_examples = ctx.saved_tensors
    *d_states, d_sinks = _gradients([d_output, *saved], sinks, tiles, long_examples, *ctx.scoring)
    return *d_states, None if sinks is None else d_sinks, None, None, None, None, None


_attend.register_autograd(_backward, setup_context=_remember)
