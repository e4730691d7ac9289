"""Causal attention within the examples of a packed row, as Triton kernels with one program for each tile and head.

Tensors are contiguous `[tokens, heads, head size]`. A row of `tiles` is an example's first token, its length, and the
tile's first position within it. Scores are in units of log 2, and no sum depends on the order in which programs run.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

# By head size, as tuned on an H200. A program has ROWS of a tile, and takes STEP positions of the other side at a time.
_LAUNCHES = {
    64: {
        "forward": {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 2, "maxnreg": 96},
        "queries": {"ROWS": 64, "STEP": 32, "num_warps": 4, "num_stages": 3, "maxnreg": 96},
        "keys": {"ROWS": 128, "STEP": 32, "num_warps": 4, "num_stages": 2},
    },
    128: {
        "forward": {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 3},
        "queries": {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 2},
        "keys": {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 2},
    },
}
_LOG2_E = math.log2(math.e)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: torch.Tensor, tile: int, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and each query's log of its sum of weights as `[heads, tokens]`."""
    tokens, heads, _ = query.shape
    output, normalizer = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
    launch = _launch("forward", query, key, tile)
    inputs = *_readers(launch["ROWS"], query), *_readers(launch["STEP"], key, value)
    programs = len(tiles) * tile // launch["ROWS"] * heads
    _forward[(programs,)](*inputs, output, normalizer, tiles, tokens, scale * _LOG2_E, **launch)
    return output, normalizer


def gradients(
    d_output: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    normalizer: torch.Tensor,
    tiles: torch.Tensor,
    tile: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tokens, heads, _ = query.shape
    d_query, d_key, d_value, mean = map(torch.empty_like, (query, key, value, normalizer))
    shared = normalizer, mean, tiles, tokens, scale, scale * _LOG2_E

    launch = _launch("queries", query, key, tile)
    inputs = *_readers(launch["ROWS"], query, d_output), *_readers(launch["STEP"], key, value)
    programs = len(tiles) * tile // launch["ROWS"] * heads
    _query_gradient[(programs,)](d_query, output, *inputs, *shared, **launch)

    launch = _launch("keys", query, key, tile)
    inputs = *_readers(launch["STEP"], query, d_output), *_readers(launch["ROWS"], key, value)
    programs = len(tiles) * tile // launch["ROWS"] * key.shape[1]
    _key_gradients[(programs,)](d_key, d_value, *inputs, *shared, **launch)
    return d_query, d_key, d_value


def _launch(kernel: str, query: torch.Tensor, key: torch.Tensor, tile: int) -> dict[str, int]:
    _, heads, size = query.shape
    return {"HEADS": heads, "KEY_HEADS": key.shape[1], "SIZE": size, "TILE": tile, **_LAUNCHES[size][kernel]}


def _readers(rows: int, *tensors: torch.Tensor) -> list[TensorDescriptor]:
    """Each loads `rows` tokens of one head by Hopper's copy engine. Past an example's end those are the next one's."""
    return [TensorDescriptor.from_tensor(states.flatten(1), [rows, states.shape[2]]) for states in tensors]


@triton.jit
def _part(tiles: tl.tensor, number: tl.tensor, TILE: tl.constexpr, ROWS: tl.constexpr) -> Any:
    row = tiles + number // (TILE // ROWS) * 3
    return tl.load(row), tl.load(row + 1), tl.load(row + 2) + number % (TILE // ROWS) * ROWS


@triton.jit
def _at(
    states: tl.tensor, start: tl.tensor, head: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    return (
        states
        + (start.to(tl.int64) * HEADS + head) * SIZE
        + (rows[:, None] * (HEADS * SIZE) + tl.arange(0, SIZE)[None, :])
    )


@triton.jit
def _add_keys(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    total: tl.tensor,
    weight_sum: tl.tensor,
    highest: tl.tensor,
    factor: tl.tensor,
    visible: tl.tensor,
) -> Any:
    scores = tl.dot(query, key.T)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_highest = tl.maximum(highest, tl.max(scores, 1) * factor)
    weights, decay = tl.exp2(scores * factor - new_highest[:, None]), tl.exp2(highest - new_highest)
    total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
    return total, weight_sum * decay + tl.sum(weights, 1), new_highest


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    normalizers: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    factor: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # From the end, since the last queries see the most keys and should not be left for last.
    start, length, first = _part(tiles, (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, TILE, ROWS)
    if first >= length:
        return
    head = tl.program_id(0) % HEADS
    key_column = head // (HEADS // KEY_HEADS) * SIZE
    rows, steps = first + tl.arange(0, ROWS), tl.arange(0, STEP)
    query = queries.load([start + first, head * SIZE])
    total, weight_sum = tl.zeros([ROWS, SIZE], tl.float32), tl.zeros([ROWS], tl.float32)
    highest = tl.full([ROWS], -float("inf"), tl.float32)
    for at in range(0, first, STEP):
        key, value = keys.load([start + at, key_column]), values.load([start + at, key_column])
        total, weight_sum, highest = _add_keys(query, key, value, total, weight_sum, highest, factor, None)
    for at in range(first, tl.minimum(first + ROWS, length), STEP):
        visible = rows[:, None] >= (at + steps)[None, :]
        key, value = keys.load([start + at, key_column]), values.load([start + at, key_column])
        total, weight_sum, highest = _add_keys(query, key, value, total, weight_sum, highest, factor, visible)
    tl.store(_at(outputs, start, head, rows, HEADS, SIZE), total / weight_sum[:, None], (rows < length)[:, None])
    tl.store(normalizers + head * tokens + start + rows, highest + tl.log2(weight_sum), rows < length)


@triton.jit
def _add_to_query_gradient(
    query: tl.tensor,
    d_output: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    total: tl.tensor,
    normalizer: tl.tensor,
    mean: tl.tensor,
    factor: tl.tensor,
    visible: tl.tensor,
) -> tl.tensor:
    weights = tl.exp2(tl.dot(query, key.T) * factor - normalizer)
    if visible is not None:
        weights = tl.where(visible, weights, 0)
    return tl.dot((weights * (tl.dot(d_output, value.T) - mean[:, None])).to(key.dtype), key, total)


@triton.jit(do_not_specialize=["tokens"])
def _query_gradient(
    d_queries: tl.tensor,
    outputs: tl.tensor,
    queries: tl.tensor,
    d_outputs: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    normalizers: tl.tensor,
    means: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also writes `means`: for each query, the gradient by its weights, averaged with those weights."""
    start, length, first = _part(tiles, (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, TILE, ROWS)
    if first >= length:
        return
    head = tl.program_id(0) % HEADS
    key_column = head // (HEADS // KEY_HEADS) * SIZE
    rows, steps = first + tl.arange(0, ROWS), tl.arange(0, STEP)
    is_row = rows < length
    query = queries.load([start + first, head * SIZE])
    d_output = d_outputs.load([start + first, head * SIZE])
    output = tl.load(_at(outputs, start, head, rows, HEADS, SIZE), is_row[:, None], 0)
    normalizer = tl.load(normalizers + head * tokens + start + rows, is_row, 0)[:, None]
    mean = tl.sum(output.to(tl.float32) * d_output.to(tl.float32), 1)
    tl.store(means + head * tokens + start + rows, mean, is_row)
    total = tl.zeros([ROWS, SIZE], tl.float32)
    for at in range(0, first, STEP):
        key, value = keys.load([start + at, key_column]), values.load([start + at, key_column])
        total = _add_to_query_gradient(query, d_output, key, value, total, normalizer, mean, factor, None)
    for at in range(first, tl.minimum(first + ROWS, length), STEP):
        visible = rows[:, None] >= (at + steps)[None, :]
        key, value = keys.load([start + at, key_column]), values.load([start + at, key_column])
        total = _add_to_query_gradient(query, d_output, key, value, total, normalizer, mean, factor, visible)
    tl.store(_at(d_queries, start, head, rows, HEADS, SIZE), total * scale, is_row[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _key_gradients(
    d_keys: tl.tensor,
    d_values: tl.tensor,
    queries: tl.tensor,
    d_outputs: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    normalizers: tl.tensor,
    means: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    start, length, first = _part(tiles, tl.program_id(0) // KEY_HEADS, TILE, ROWS)
    if first >= length:
        return
    key_head = tl.program_id(0) % KEY_HEADS
    rows, steps = first + tl.arange(0, ROWS), tl.arange(0, STEP)
    is_row = (rows < length)[:, None]
    key = keys.load([start + first, key_head * SIZE])
    value = values.load([start + first, key_head * SIZE])
    d_key, d_value = tl.zeros([ROWS, SIZE], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    # First the queries that see only some of the tile's keys, then those that see all.
    for sees_all in tl.static_range(2):
        begin = first + ROWS * sees_all
        end = length if sees_all else tl.minimum(first + ROWS, length)
        for turn in range(tl.cdiv(end - begin, STEP) * GROUP):
            head, at = key_head * GROUP + turn % GROUP, begin + turn // GROUP * STEP
            query, d_output = queries.load([start + at, head * SIZE]), d_outputs.load([start + at, head * SIZE])
            columns = at + steps
            # An infinite normalizer takes all weight from the queries past the example's end.
            exists = columns < length
            normalizer = tl.load(normalizers + head * tokens + start + columns, exists, float("inf"))
            mean = tl.load(means + head * tokens + start + columns, exists, 0)
            weights = tl.exp2(tl.dot(key, query.T) * factor - normalizer[None, :])
            if not sees_all:
                weights = tl.where(rows[:, None] <= columns[None, :], weights, 0)
            d_weights = tl.dot(value, d_output.T)
            d_value = tl.dot(weights.to(key.dtype), d_output, d_value)
            d_key = tl.dot((weights * (d_weights - mean[None, :])).to(key.dtype), query, d_key)
    tl.store(_at(d_keys, start, key_head, rows, KEY_HEADS, SIZE), d_key * scale, is_row)
    tl.store(_at(d_values, start, key_head, rows, KEY_HEADS, SIZE), d_value, is_row)
