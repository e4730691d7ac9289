"""Causal attention in torch's own operators, one example at a time. It runs anywhere, and takes any setting."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

# Where there is a mask or a table of scores, it has so many rows at most.
QUERIES_AT_ONCE = 1024


def visible_keys(length: int, window: int | None, device: torch.device, count: int | None = None) -> torch.Tensor:
    """For each query of one example, or for the last `count`, the keys that it attends to."""
    before = length - (count or length)
    causal = torch.ones(length - before, length, dtype=torch.bool, device=device).tril(before)
    return causal if window is None else causal.triu(before + 1 - window)


@torch.compiler.disable
def plain_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    example_lengths: torch.Tensor,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    dropout: float = 0.0,
    query_lengths: torch.Tensor | None = None,
) -> torch.Tensor:
    """Takes `[1, heads, tokens, head size]` and returns `[1, tokens, heads, head size]`.

    With `query_lengths`, only so many of each example's last tokens have queries.
    """
    attention = nn.functional.scaled_dot_product_attention

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        count, length = query.shape[2], key.shape[2]
        if softcap is None and sinks is None and count == length <= (window or length):
            return attention(query, key, value, None, dropout, True, scale=scale)
        if count <= QUERIES_AT_ONCE:
            return with_a_mask(query, key, value)
        outputs, end = [], length - count
        for own in query.split(QUERIES_AT_ONCE, 2):
            keys = slice(max(0, end + 1 - (window or length)), end := end + own.shape[2])
            outputs.append(checkpoint(with_a_mask, own, key[:, :, keys], value[:, :, keys], use_reentrant=False))
        return torch.cat(outputs, 2)

    def with_a_mask(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        count, length = query.shape[2], key.shape[2]
        mask = visible_keys(length, window, query.device, count)
        if softcap is None and sinks is None:
            return attention(query, key, value, mask, dropout, scale=scale)
        scores = (query @ key.transpose(2, 3)).float() * scale
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        scores = scores.masked_fill(~mask, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(1, -1, count, 1)], dim=-1)
        return nn.functional.dropout(scores.softmax(-1)[..., :length].to(value.dtype), dropout) @ value

    if (queries_per_key := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(queries_per_key, dim=1), value.repeat_interleave(queries_per_key, dim=1)
    lengths = example_lengths.tolist()
    queries = query.split(lengths if query_lengths is None else query_lengths.tolist(), dim=2)
    examples = zip(queries, key.split(lengths, dim=2), value.split(lengths, dim=2), strict=True)
    return torch.cat([attend(*example).transpose(1, 2) for example in examples], dim=1)
