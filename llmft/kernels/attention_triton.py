"""Causal attention within the examples of a packed row, as Triton kernels with one program for each tile and head.

Tensors are contiguous `[tokens, heads, head size]`. A row of `tiles` is an example's first key, its length, the tile's
first position within it, where its first query would lie, and how many of its first positions have no query.
Scores are in units of log 2, and no sum depends on the order in which programs run. An argument that is None is
compiled away.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from llmft.kernels.cards import is_on_hopper
from llmft.kernels.launching import ceil_div

# By head size; 64 and 128 as tuned on an H200.
# A program has ROWS of a tile, and takes STEP positions of the other side at a time.
# With more than a GROUP of queries' heads for each of the keys', the longest example's programs would finish last.
# Where the gradients of keys and values would not fit the registers together, the "values" have a launch of their own.
_LAUNCHES = {
    64: {
        "forward": {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 2, "maxnreg": 96},
        "queries": {"ROWS": 64, "STEP": 32, "num_warps": 4, "num_stages": 3, "maxnreg": 96},
        "keys": {"ROWS": 128, "STEP": 32, "GROUP": 4, "num_warps": 4, "num_stages": 2},
    },
    128: {
        "forward": {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 3},
        "queries": {"ROWS": 64, "STEP": 64, "num_warps": 4, "num_stages": 2},
        "keys": {"ROWS": 64, "STEP": 64, "GROUP": 4, "num_warps": 4, "num_stages": 2},
    },
    256: {
        "forward": {"ROWS": 64, "STEP": 32, "num_warps": 4, "num_stages": 2},
        "queries": {"ROWS": 64, "STEP": 32, "num_warps": 4, "num_stages": 2},
        "keys": {"ROWS": 64, "STEP": 32, "GROUP": 2, "num_warps": 4, "num_stages": 2},
        "values": {"ROWS": 64, "STEP": 32, "GROUP": 2, "num_warps": 4, "num_stages": 2},
    },
    512: {
        "forward": {"ROWS": 64, "STEP": 32, "num_warps": 4, "num_stages": 2},
        "queries": {"ROWS": 64, "STEP": 16, "num_warps": 4, "num_stages": 2},
        "keys": {"ROWS": 64, "STEP": 16, "GROUP": 2, "num_warps": 4, "num_stages": 2},
        "values": {"ROWS": 64, "STEP": 16, "GROUP": 2, "num_warps": 4, "num_stages": 2},
    },
}
# As tuned on an H100. They take more shared memory than other cards have.
_ON_HOPPER = {
    (256, "queries"): {"num_stages": 3},
    (256, "keys"): {"ROWS": 128, "num_warps": 8, "num_stages": 3},
    (256, "values"): {"ROWS": 128, "num_warps": 8, "num_stages": 3},
    (512, "forward"): {"num_stages": 3},
    (512, "queries"): {"num_stages": 3},
}
# More would not fit the registers. The halves of a larger head run as two heads, whose scores are summed.
_LARGEST_PART = 256
_LOG2_E = math.log2(math.e)
_CHANGING = ["tokens", "window"]


def attend(
    states: list[torch.Tensor], sinks: torch.Tensor | None, tiles: torch.Tensor, tile: int, *scoring: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, and each query's log of its sum of weights as `[heads, tokens]`. A sink's weight is in that sum."""
    query, key, value = states
    tokens, heads, _ = query.shape
    output, normalizer = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
    launch = _launch("forward", query, key, tile, *scoring)
    inputs = *_readers(launch["ROWS"], query), *_readers(launch["STEP"], key, value)
    programs = len(tiles) * tile // launch["ROWS"] * launch["HEADS"]
    _forward[(programs,)](*inputs, None if sinks is None else sinks * _LOG2_E, output, normalizer, tiles, **launch)
    return output, normalizer


def gradients(
    saved: list[torch.Tensor], sinks: torch.Tensor | None, tiles: torch.Tensor, tile: int, *scoring: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    query, normalizer = saved[1], saved[5]
    mean = torch.empty_like(normalizer)
    d_query = _by_queries(saved, mean, tiles, tile, scoring)
    parts = (_by_keys(kernel, saved, mean, tiles, tile, scoring) for kernel in _for_keys(query))
    d_key, d_value = itertools.chain(*parts)
    if sinks is None:
        return d_query, d_key, d_value, mean.new_empty(query.shape[1])
    # A sink is a key whose value is zero.
    return d_query, d_key, d_value, -(torch.exp2(sinks[:, None] * _LOG2_E - normalizer) * mean).sum(1)


def each_kernel(
    query: torch.Tensor, key: torch.Tensor, sinks: torch.Tensor | None, tiles: torch.Tensor, tile: int, *scoring: Any
) -> list[Callable[[], object]]:
    """A launch of each by itself, to have it built. The results mean nothing."""
    sums = query.new_zeros(query.shape[1], query.shape[0], dtype=torch.float32)
    inputs = [query, query, key, key, query, sums], sums.clone(), tiles, tile, scoring
    return [
        functools.partial(attend, [query, key, key], sinks, tiles, tile, *scoring),
        functools.partial(_by_queries, *inputs),
        *(functools.partial(_by_keys, kernel, *inputs) for kernel in _for_keys(query)),
    ]


def _by_queries(saved: Any, mean: torch.Tensor, tiles: torch.Tensor, tile: int, scoring: Any) -> torch.Tensor:
    """It fills `mean`, which the keys' gradients need."""
    d_output, query, key, value, output, normalizer = saved
    d_query, launch = torch.empty_like(query), _launch("queries", query, key, tile, *scoring)
    inputs = *_readers(launch["ROWS"], query, d_output), *_readers(launch["STEP"], key, value)
    programs = len(tiles) * tile // launch["ROWS"] * launch["HEADS"]
    _query_gradient[(programs,)](d_query, output, *inputs, normalizer, mean, tiles, scoring[0], **launch)
    return d_query


def _for_keys(query: torch.Tensor) -> list[str]:
    return [kernel for kernel in ("keys", "values") if kernel in _LAUNCHES[query.shape[2]]]


def _by_keys(kernel: str, saved: Any, mean: torch.Tensor, tiles: torch.Tensor, tile: int, scoring: Any) -> Any:
    """The keys' gradient, the values', or both."""
    d_output, query, key, value, _, normalizer = saved
    launch, sharing = _launch(kernel, query, key, tile, *scoring), query.shape[1] // key.shape[1]
    inputs = *_readers(launch["STEP"], query, d_output), *_readers(launch["ROWS"], key, value)
    group = max(count for count in range(1, launch["GROUP"] + 1) if sharing % count == 0)
    wanted = kernel == "keys", kernel == _for_keys(query)[-1]
    outputs = [key.new_empty(*key.shape[:2], sharing // group, key.shape[2]) if own else None for own in wanted]
    programs = len(tiles) * tile // launch["ROWS"] * launch["HEADS"] // group
    _key_gradients[(programs,)](*outputs, *inputs, normalizer, mean, tiles, scoring[0], **launch | {"GROUP": group})
    return [each.sum(2) if sharing > group else each.squeeze(2) for each in outputs if each is not None]


def _launch(
    kernel: str, query: torch.Tensor, key: torch.Tensor, tile: int, scale: float, window: int | None, cap: float | None
) -> dict[str, Any]:
    """With a soft cap, a score is `factor * tanh(squash * product)`, and else `factor * product`."""
    tokens, heads, size = query.shape
    scoring = {"factor": (cap or scale) * _LOG2_E, "squash": cap and scale / cap, "window": window, "tokens": tokens}
    parts = ceil_div(size, _LARGEST_PART)
    sizes = {"HEADS": heads * parts, "KEY_HEADS": key.shape[1] * parts, "SIZE": size // parts, "PARTS": parts}
    tuned = _ON_HOPPER.get((size, kernel), {}) if is_on_hopper(query) else {}
    return {**sizes, "TILE": tile, **_LAUNCHES[size][kernel], **tuned, **scoring}


def _readers(rows: int, *tensors: torch.Tensor) -> list[TensorDescriptor]:
    """Each loads `rows` tokens of one head by Hopper's copy engine. Past an example's end those are the next one's."""
    return [
        TensorDescriptor.from_tensor(states.flatten(1), [rows, min(states.shape[2], _LARGEST_PART)])
        for states in tensors
    ]


@triton.jit
def _part(tiles: tl.tensor, number: tl.tensor, TILE: tl.constexpr, ROWS: tl.constexpr) -> Any:
    row = tiles + number // (TILE // ROWS) * 5
    first = tl.load(row + 2) + number % (TILE // ROWS) * ROWS
    return tl.load(row), tl.load(row + 1), first, tl.load(row + 3), tl.load(row + 4)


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
def _load(reader: tl.tensor, row: tl.tensor, column: tl.tensor, PARTS: tl.constexpr) -> Any:
    """The program's own part of a head, and then any other."""
    if PARTS == 1:
        parts = (reader.load([row, column]),)
    else:
        parts = reader.load([row, column]), reader.load([row, column ^ reader.block_shape[1]])  # type: ignore[assignment]
    return parts


@triton.jit
def _products(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    products = tl.dot(left[0], right[0].T)
    if len(left) == 2:
        products = tl.dot(left[1], right[1].T, products)
    return products


@triton.jit
def _scores(left: tl.tensor, right: tl.tensor, squash: tl.tensor) -> tl.tensor:
    products = _products(left, right)
    if squash is not None:
        products = 2 * tl.sigmoid(products * (2 * squash)) - 1
    return products


@triton.jit
def _visible(distance: tl.tensor, window: tl.tensor) -> tl.tensor:
    """Of a key that lies so far behind a query."""
    visible = distance >= 0
    if window is not None:
        visible &= distance < window
    return visible


@triton.jit
def _keys_of(
    first: tl.tensor, length: tl.tensor, window: tl.tensor, PHASE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr
) -> Any:
    """The keys at the window's edge, then those that all of the queries see, and then those on the diagonal."""
    if window is None:
        edge, inside = 0, 0
    else:
        edge = tl.maximum(first - window + 1, 0) // STEP * STEP
        inside = tl.minimum(tl.cdiv(tl.maximum(first + ROWS - window, 0), STEP) * STEP, first)
    if PHASE == 0:
        begin, end = edge, inside
    elif PHASE == 1:
        begin, end = inside, first
    else:
        begin, end = first, tl.minimum(first + ROWS, length)
    return begin, end


@triton.jit(do_not_specialize=_CHANGING)
def _forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    normalizers: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    factor: tl.tensor,
    squash: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # From the end, since the last queries see the most keys and should not be left for last.
    start, length, first, own, skipped = _part(tiles, (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, TILE, ROWS)
    if first >= length or first + ROWS <= skipped:
        return
    head = tl.program_id(0) % HEADS
    key_column = (head // PARTS // (HEADS // KEY_HEADS) * PARTS + head % PARTS) * SIZE
    rows, steps = first + tl.arange(0, ROWS), tl.arange(0, STEP)
    is_row = (rows >= skipped) & (rows < length)
    query = _load(queries, own + first, head * SIZE, PARTS)
    total, weight_sum = tl.zeros([ROWS, SIZE], tl.float32), tl.zeros([ROWS], tl.float32)
    # Finite, since a query may see no key of a step at the window's edge.
    highest = tl.full([ROWS], -1e30, tl.float32)
    if sinks is not None:
        weight_sum, highest = weight_sum + 1, weight_sum + tl.load(sinks + head // PARTS)
    for phase in tl.static_range(1 if window is None else 0, 3):
        begin, end = _keys_of(first, length, window, phase, ROWS, STEP)
        for at in range(begin, end, STEP):
            key, value = _load(keys, start + at, key_column, PARTS), _load(values, start + at, key_column, PARTS)
            scores = _scores(query, key, squash)
            if phase != 1:
                scores = tl.where(_visible(rows[:, None] - (at + steps)[None, :], window), scores, -float("inf"))
            new_highest = tl.maximum(highest, tl.max(scores, 1) * factor)
            weights, decay = tl.exp2(scores * factor - new_highest[:, None]), tl.exp2(highest - new_highest)
            total = tl.dot(weights.to(value[0].dtype), value[0], total * decay[:, None])
            weight_sum, highest = weight_sum * decay + tl.sum(weights, 1), new_highest
    tl.store(_at(outputs, own, head, rows, HEADS, SIZE), total / weight_sum[:, None], is_row[:, None])
    if head % PARTS == 0:
        tl.store(normalizers + head // PARTS * tokens + own + rows, highest + tl.log2(weight_sum), is_row)


@triton.jit(do_not_specialize=_CHANGING)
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
    scale: tl.tensor,
    tokens: tl.tensor,
    factor: tl.tensor,
    squash: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """It also writes `means`: for each query, the gradient by its weights, averaged with those weights."""
    start, length, first, own, skipped = _part(tiles, (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, TILE, ROWS)
    if first >= length or first + ROWS <= skipped:
        return
    head = tl.program_id(0) % HEADS
    key_column = (head // PARTS // (HEADS // KEY_HEADS) * PARTS + head % PARTS) * SIZE
    rows, steps = first + tl.arange(0, ROWS), tl.arange(0, STEP)
    is_row = (rows >= skipped) & (rows < length)
    query = _load(queries, own + first, head * SIZE, PARTS)
    d_output = _load(d_outputs, own + first, head * SIZE, PARTS)
    normalizer = tl.load(normalizers + head // PARTS * tokens + own + rows, is_row, 0)[:, None]
    mean = tl.zeros([ROWS], tl.float32)
    for part in tl.static_range(PARTS):
        output = tl.load(_at(outputs, own, head ^ part, rows, HEADS, SIZE), is_row[:, None], 0)
        mean += tl.sum(output.to(tl.float32) * d_output[part].to(tl.float32), 1)
    tl.store(means + head // PARTS * tokens + own + rows, mean, is_row)
    total = tl.zeros([ROWS, SIZE], tl.float32)
    for phase in tl.static_range(1 if window is None else 0, 3):
        begin, end = _keys_of(first, length, window, phase, ROWS, STEP)
        for at in range(begin, end, STEP):
            key, value = _load(keys, start + at, key_column, PARTS), _load(values, start + at, key_column, PARTS)
            scores = _scores(query, key, squash)
            weights = tl.exp2(scores * factor - normalizer)
            if phase != 1:
                weights = tl.where(_visible(rows[:, None] - (at + steps)[None, :], window), weights, 0)
            d_scores = weights * (_products(d_output, value) - mean[:, None])
            if squash is not None:
                d_scores *= 1 - scores * scores
            total = tl.dot(d_scores.to(key[0].dtype), key[0], total)
    tl.store(_at(d_queries, own, head, rows, HEADS, SIZE), total * scale, is_row[:, None])


@triton.jit
def _queries_of(
    first: tl.tensor, length: tl.tensor, window: tl.tensor, PHASE: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr
) -> Any:
    """The queries on the diagonal, then those that see all of the keys, and then those at the window's edge."""
    if window is None:
        edge, outside = length, length
    else:
        edge, outside = first + tl.maximum(window // STEP * STEP, ROWS), first + ROWS + window - 1
    if PHASE == 0:
        begin, end = first, first + ROWS
    elif PHASE == 1:
        begin, end = first + ROWS, edge
    else:
        begin, end = edge, outside
    return begin, tl.minimum(end, length)


@triton.jit(do_not_specialize=_CHANGING)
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
    scale: tl.tensor,
    tokens: tl.tensor,
    factor: tl.tensor,
    squash: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """It sums over `GROUP` heads of queries, and so writes the gradients of `HEADS // GROUP` heads of keys."""
    number = (tl.num_programs(0) - 1 - tl.program_id(0)) // (HEADS // GROUP)
    start, length, first, own, skipped = _part(tiles, number, TILE, ROWS)
    # Mirrored, since an example's first keys are seen by the most queries.
    first = tl.cdiv(length, TILE) * TILE - ROWS - first
    if first >= length or first < 0:
        return
    group = tl.program_id(0) % (HEADS // GROUP)
    key_head = group // PARTS * GROUP // (HEADS // KEY_HEADS) * PARTS + group % PARTS
    rows, steps = first + tl.arange(0, ROWS), tl.arange(0, STEP)
    is_row = (rows < length)[:, None]
    key = _load(keys, start + first, key_head * SIZE, PARTS)
    value = _load(values, start + first, key_head * SIZE, PARTS)
    d_key, d_value = tl.zeros([ROWS, SIZE], tl.float32), tl.zeros([ROWS, SIZE], tl.float32)
    for phase in tl.static_range(2 if window is None else 3):
        begin, end = _queries_of(first, length, window, phase, ROWS, STEP)
        begin = tl.maximum(begin, skipped // STEP * STEP)
        for turn in range(tl.cdiv(end - begin, STEP) * GROUP):
            head, at = (
                (group // PARTS * GROUP + turn % GROUP) * PARTS + group % PARTS,
                begin + turn // GROUP * STEP,
            )
            query = _load(queries, own + at, head * SIZE, PARTS)
            d_output = _load(d_outputs, own + at, head * SIZE, PARTS)
            columns = at + steps
            # An infinite normalizer takes all weight from the queries of other examples.
            exists = (columns >= skipped) & (columns < length)
            normalizer = tl.load(normalizers + head // PARTS * tokens + own + columns, exists, float("inf"))
            mean = tl.load(means + head // PARTS * tokens + own + columns, exists, 0)
            scores = _scores(key, query, squash)
            weights = tl.exp2(scores * factor - normalizer[None, :])
            if phase != 1:
                weights = tl.where(_visible(columns[None, :] - rows[:, None], window), weights, 0)
            if d_keys is not None:
                d_weights = _products(value, d_output)
            if d_values is not None:
                d_value = tl.dot(weights.to(key[0].dtype), d_output[0], d_value)
            if d_keys is not None:
                d_scores = weights * (d_weights - mean[None, :])
                if squash is not None:
                    d_scores *= 1 - scores * scores
                d_key = tl.dot(d_scores.to(key[0].dtype), query[0], d_key)
    if d_keys is not None:
        tl.store(_at(d_keys, start, group, rows, HEADS // GROUP, SIZE), d_key * scale, is_row)
    if d_values is not None:
        tl.store(_at(d_values, start, group, rows, HEADS // GROUP, SIZE), d_value, is_row)
