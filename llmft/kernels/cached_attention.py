"""Attention of each row's one new token over its keys and values so far."""

from typing import NamedTuple

import torch


class Rows(NamedTuple):
    slots: torch.Tensor
    """Where each one's keys lie."""
    starts: torch.Tensor
    """The position of each one's first key."""
    last: torch.Tensor
    """That of the new token, which is the same for all."""


def cached_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: Rows,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Of `[rows, heads, head size]` over `[slots, heads, positions, head size]`."""
    if not query.is_cuda:
        return plain_cached_attention(query, key, value, rows, scale, window, softcap, sinks)
    from llmft.kernels import cached_attention_triton

    return cached_attention_triton.attend(query, key, value, rows, scale, window, softcap, sinks)


def plain_cached_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: Rows,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The same in torch's own operators."""
    places = torch.arange(key.shape[2], device=key.device)
    is_seen = (places >= rows.starts[:, None]) & (places <= rows.last) & (places > rows.last - (window or len(places)))
    # What no row has written may be anything.
    key, value = (torch.where(is_seen[:, None, :, None], each[rows.slots], 0) for each in (key, value))
    scores = query.unflatten(1, (key.shape[1], -1)) @ key.mT * scale
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~is_seen[:, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(key.shape[1], -1, 1).expand(len(query), -1, -1, -1)], 3)
    return (scores.softmax(3)[..., : len(places)] @ value).flatten(1, 2)
