"""Attention over a cache as a Triton kernel. A program reads one head of one row's keys once, for all their queries."""

import torch
import triton
import triton.language as tl

from llmft.kernels.cached_attention import Rows
from llmft.kernels.launching import power_of_two

# Of keys that a program takes at a time.
_BYTES_A_STEP = 8192
_SMALLEST_SIDE = 16


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: Rows,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    query, key, value = (each.contiguous() for each in (query, key, value))
    output, (_, key_heads, capacity, size) = torch.empty_like(query), key.shape
    group = query.shape[1] // key_heads
    sides = [max(_SMALLEST_SIDE, power_of_two(side)) for side in (group, size)]
    step = max(_SMALLEST_SIDE, min(64, _BYTES_A_STEP // (sides[1] * key.itemsize)))
    inputs = query, key, value, sinks, *rows, output, capacity, scale, window, softcap
    _attend[len(query), key_heads](*inputs, key_heads, group, size, *sides, step, num_warps=2 if size <= 64 else 4)
    return output


@triton.jit(do_not_specialize=["capacity", "window"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    last: tl.tensor,
    outputs: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, key_head = tl.program_id(0), tl.program_id(1)
    heads, columns, steps = key_head * GROUP + tl.arange(0, HEIGHT), tl.arange(0, WIDTH), tl.arange(0, STEP)
    is_head, is_column = tl.arange(0, HEIGHT) < GROUP, (columns < SIZE)[None, :]
    own = (row * KEY_HEADS * GROUP + heads[:, None]) * SIZE + columns[None, :]
    query = tl.load(queries + own, is_head[:, None] & is_column, 0)
    begin, end = tl.load(starts + row).to(tl.int32), tl.load(last).to(tl.int32) + 1
    if window is not None:
        begin = tl.maximum(begin, end - window)
    first = (tl.load(slots + row) * KEY_HEADS + key_head) * capacity * SIZE
    total, weight_sum = tl.zeros([HEIGHT, WIDTH], tl.float32), tl.zeros([HEIGHT], tl.float32)
    highest = tl.full([HEIGHT], -1e30, tl.float32)
    if sinks is not None:
        weight_sum, highest = weight_sum + 1, tl.load(sinks + heads, is_head, 0).to(tl.float32)
    for at in range(begin, end, STEP):
        exists, places = at + steps < end, first + (at + steps)[:, None] * SIZE + columns[None, :]
        key = tl.load(keys + places, exists[:, None] & is_column, 0)
        value = tl.load(values + places, exists[:, None] & is_column, 0)
        scores = tl.dot(query, key.T, input_precision="ieee") * scale
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)
        scores = tl.where(exists[None, :], scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_highest[:, None]), tl.exp(highest - new_highest)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
        weight_sum, highest = weight_sum * decay + tl.sum(weights, 1), new_highest
    tl.store(outputs + own, total / weight_sum[:, None], is_head[:, None] & is_column)
