"""Causal attention over a packed row, which stops at each example's boundary. Each layer gets the best kernel for it.

It is registered with transformers' `AttentionInterface`, so the boundaries need no help from a model's own masks.
"""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from llmft.hardware.precision import in_compute_dtype
from llmft.kernels import attention
from llmft.kernels.cards import is_on_hopper
from llmft.kernels.plain_attention import plain_attention
from llmft.model.forward.packing import Sharing
from llmft.parallel.context import ContextGroup
from llmft.runtime import compat

PACKED_ATTENTION = "llmft_packed"


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    example_lengths: torch.Tensor,
    example_positions: torch.Tensor,
    tiles: attention.Tiles | None = None,
    chunks: Any = None,
    sharing: Sharing | None = None,
    context: ContextGroup | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, tokens, head size]` and returns `[1, tokens, heads, head size]`. `s_aux` are the sinks.

    The start-up checks make sure that `attention_mask` and `unused` hold nothing that would change the result.
    """
    if is_chunked := bool(getattr(module, "attention_chunk", None)):
        cu_seq_lens_q, max_length_q, example_lengths, tiles = chunks
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _with_own_temperature(module, query, example_positions)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sinks: Any) -> torch.Tensor:
        """Of the whole row, as `[tokens, heads, head size]`."""
        scoring, obstacle = (scale, sliding_window, softcap, sinks), flash_obstacle(query, value, softcap, sinks)
        own_boundaries = own_lengths = None
        if sharing is not None:
            key, value = _repeated(key, sharing.places), _repeated(value, sharing.places)
            # Chunks need a query for each key, so there the prefix attends once for each sequence.
            if is_chunked:
                query = _repeated(query, sharing.places)
            else:
                own_boundaries, own_lengths = sharing.own_boundaries, sharing.own_lengths
        if tiles is not None and not dropout and prefers_tiles(query, value, obstacle):
            output = attention.tiled_attention(
                query.contiguous(), key.contiguous(), value.contiguous(), tiles, *scoring
            )
        elif obstacle is None:
            inputs = query.contiguous(), key.contiguous(), value.contiguous(), cu_seq_lens_q, max_length_q
            output = compat.varlen_flash_attention(
                *inputs, scale=scale, window=sliding_window, dropout=dropout, query_boundaries=own_boundaries
            )
        else:
            query, key, value = (states.transpose(0, 1).unsqueeze(0) for states in (query, key, value))
            output = plain_attention(query, key, value, example_lengths, *scoring, dropout, own_lengths).squeeze(0)
        return output.index_select(0, sharing.own_tokens) if sharing is not None and is_chunked else output

    query, key, value = (in_compute_dtype(states).squeeze(0).transpose(0, 1) for states in (query, key, value))
    if context is None:
        return attend(query, key, value, s_aux).unsqueeze(0), None
    return context.by_heads(attend, [query], [key, value], [s_aux]).unsqueeze(0), None


def _repeated(states: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """By way of fp32, so that the copies' gradients are added in that. In 16 bits it also takes longer."""
    return states.float().index_select(0, places).to(states.dtype)


def flash_obstacle(query: torch.Tensor, value: torch.Tensor, softcap: float | None, sinks: Any) -> str | None:
    """What rules out torch's variable-length flash kernel, if anything does."""
    head_size = query.shape[-1]
    if not query.is_cuda:
        return "on a CPU"
    if query.dtype == torch.float32:
        return "in fp32"
    if torch.cuda.get_device_capability(query.device) < (8, 0):
        return "on this GPU"
    if not compat.HAS_VARLEN_ATTENTION:
        return "on this torch"
    if softcap is not None or sinks is not None:
        return "with a soft cap" if sinks is None else "with sinks"
    return "with this head size" if head_size != value.shape[-1] or head_size % 8 or head_size > 256 else None


def prefers_tiles(query: torch.Tensor, value: torch.Tensor, flash_obstacle: str | None) -> bool:
    """Whether our own kernels are the best. They beat flash attention on the card that they are tuned for."""
    is_possible = compat.HAS_VARLEN_ATTENTION and attention.can_take(query, value)
    return is_possible and (flash_obstacle is not None or is_on_hopper(query))


def _with_own_temperature(layer: Any, query: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The layer has scaled each query by its place in the row, and not by that in its example."""
    places = torch.stack([positions[0], torch.arange(query.shape[2], device=query.device)])
    own, given = 1 + layer.attn_scale * torch.log1p(torch.floor((places + 1) / layer.floor_scale))
    return (query * (own / given)[:, None]).to(query.dtype)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
