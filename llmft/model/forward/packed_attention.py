"""Causal attention over a packed row, which stops at each example's boundary.

It is registered with transformers' `AttentionInterface`, so the boundaries need no help from a model's own masks.
"""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from llmft.batches.microbatch import Microbatch
from llmft.kernels import attention
from llmft.runtime import compat

PACKED_ATTENTION = "llmft_packed"


def packing_arguments(batch: Microbatch, with_tiles: bool = False) -> dict[str, Any]:
    """The keyword arguments that carry a packed microbatch's boundaries through a model to `packed_attention`."""
    arguments = {
        "position_ids": batch["position_ids"],
        "cu_seq_lens_q": batch["boundaries"],
        "max_length_q": max(batch["example_lengths"]),
        # A host tensor: it is read without waiting for the GPU, and the compiler does not specialise on its values.
        "example_lengths": torch.tensor(batch["example_lengths"]),
    }
    if with_tiles:
        arguments["tiles"] = attention.tiles_of(batch["example_lengths"], batch["input_ids"].device)
    return arguments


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
    tiles: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, tokens, head size]` and returns `[1, tokens, heads, head size]`.

    The start-up checks make sure that `attention_mask` and `unused` hold nothing that would change the result.
    """
    dtype = _compute_dtype(query)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if flash_obstacle(query, value, softcap) is not None:
        return _attend_to_each_example(
            query, key, value, example_lengths, dropout, scaling, sliding_window, softcap
        ), None
    query, key, value = (states.squeeze(0).transpose(0, 1).contiguous() for states in (query, key, value))
    if tiles is not None and sliding_window is None and not dropout and attention.suits(query):
        return attention.tiled_attention(query, key, value, tiles, scaling).unsqueeze(0), None
    output = compat.varlen_flash_attention(
        query, key, value, cu_seq_lens_q, max_length_q, scale=scaling, window=sliding_window, dropout=dropout
    )
    return output.unsqueeze(0), None


def flash_obstacle(query: torch.Tensor, value: torch.Tensor, softcap: float | None) -> str | None:
    """What rules out the variable-length flash kernel, if anything does."""
    head_size = query.shape[-1]
    if not query.is_cuda:
        return "on a CPU"
    if _compute_dtype(query) == torch.float32:
        return "in fp32"
    if torch.cuda.get_device_capability(query.device) < (8, 0):
        return "on this GPU"
    if softcap is not None:
        return "with a soft cap"
    if head_size != value.shape[-1] or head_size % 8 or head_size > 256:
        return "with this head size"
    return None if compat.HAS_VARLEN_ATTENTION else "on this torch"


def visible_keys(length: int, window: int | None, device: torch.device) -> torch.Tensor:
    """For each query of one example, the keys that it attends to."""
    causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return causal if window is None else causal.triu(1 - window)


def _compute_dtype(states: torch.Tensor) -> torch.dtype:
    # Autocast leaves fp32 queries and keys after a rotary embedding, and does not know the flash kernel.
    device_type = states.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else states.dtype


@torch.compiler.disable
def _attend_to_each_example(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    example_lengths: torch.Tensor,
    dropout: float,
    scaling: float | None,
    window: int | None,
    softcap: float | None,
) -> torch.Tensor:
    if (queries_per_key := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(queries_per_key, dim=1), value.repeat_interleave(queries_per_key, dim=1)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    lengths = example_lengths.tolist()
    examples = zip(*(states.split(lengths, dim=2) for states in (query, key, value)), strict=True)
    return torch.cat([_attend(q, k, v, dropout, scale, window, softcap).transpose(1, 2) for q, k, v in examples], dim=1)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout: float,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> torch.Tensor:
    length = query.shape[2]
    if softcap is None:
        mask = visible_keys(length, window, query.device) if window is not None and length > window else None
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, mask is None, scale=scale)
    scores = softcap * torch.tanh(query @ key.transpose(2, 3) * (scale / softcap))
    weights = scores.masked_fill(~visible_keys(length, window, query.device), -torch.inf).softmax(
        -1, dtype=torch.float32
    )
    return nn.functional.dropout(weights.to(value.dtype), dropout) @ value


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
