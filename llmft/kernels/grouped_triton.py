"""Grouped products that fetch each token where it lies, and add an adapter's product before they store.

Tensors are contiguous, and `ends` has the row at which each expert's run ends. Arguments of None are compiled away.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from llmft.kernels.cards import is_on_hopper
from llmft.kernels.launching import ceil_div, power_of_two

_RANKS, _SUMMED = 16, 1024
# A program has ROWS x COLUMNS of the output, and takes STEP of the inputs at a time.
_LAUNCHES = {
    "thin": {"ROWS": 64, "COLUMNS": _RANKS, "STEP": 64, "num_warps": 4, "num_stages": 4},
    "wide": {"ROWS": 128, "COLUMNS": 128, "STEP": 64, "num_warps": 4, "num_stages": 3},
    # As tuned on an H100. It takes more shared memory than other cards have.
    "hopper": {"ROWS": 128, "COLUMNS": 256, "STEP": 64, "num_warps": 8, "num_stages": 4},
    "outer": {"COLUMNS": 128, "STEP": 64, "num_warps": 4, "num_stages": 4},
}


def multiply(
    rows: torch.Tensor,
    index: torch.Tensor | None,
    ends: torch.Tensor,
    stack: torch.Tensor,
    transposes: bool,
    low: torch.Tensor | None,
    thin: torch.Tensor | None,
) -> torch.Tensor:
    count, width = len(rows if index is None else index), stack.shape[1 if transposes else 2]
    launch = _LAUNCHES["thin" if width <= 2 * _RANKS else "hopper" if is_on_hopper(rows) else "wide"]
    block = [launch["COLUMNS"], launch["STEP"]] if transposes else [launch["STEP"], launch["COLUMNS"]]
    matrices, outputs = TensorDescriptor.from_tensor(stack, [1, *block]), rows.new_empty(count, width)
    # Each run may end with a tile that is not full.
    programs = (count // launch["ROWS"] + len(ends)) * ceil_div(width, launch["COLUMNS"])
    sizes = rows.shape[1], width, 0 if low is None else low.shape[1], len(ends), power_of_two(len(ends))
    _product[(programs,)](rows, index, ends, matrices, low, thin, outputs, *sizes, transposes, _RANKS, **launch)
    return outputs


def outer_product(
    low: torch.Tensor, rows: torch.Tensor, index: torch.Tensor | None, ends: torch.Tensor
) -> torch.Tensor:
    rank, width, launch = low.shape[1], rows.shape[1], _LAUNCHES["outer"]
    outputs = low.new_empty(len(ends), rank, width)
    programs = ceil_div(rank, _RANKS), ceil_div(width, launch["COLUMNS"]), len(ends)
    _outer_product[programs](low, rows, index, ends, outputs, width, rank, _RANKS, **launch)
    return outputs


def sum_rows(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`rows[places].sum(1)`."""
    outputs = rows.new_empty(len(places), width := rows.shape[1])
    _sum_rows[len(places), ceil_div(width, _SUMMED)](rows, places, outputs, width, places.shape[1], _SUMMED)
    return outputs


@triton.jit
def _sum_rows(
    rows: tl.tensor, places: tl.tensor, outputs: tl.tensor, width: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(COUNT):
        total += tl.load(rows + tl.load(places + token * COUNT + choice) * width + columns, columns < width, 0)
    tl.store(outputs + token * width + columns, total, columns < width)


@triton.jit
def _product(
    rows: tl.tensor,
    index: tl.tensor,
    ends: tl.tensor,
    matrices: tl.tensor,
    lows: tl.tensor,
    thins: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    EXPERTS: tl.constexpr,
    SPAN: tl.constexpr,
    TRANSPOSES: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile, column = tl.program_id(0) // tl.cdiv(width, COLUMNS), tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS
    experts = tl.arange(0, SPAN)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    tiles = tl.cdiv(tl.load(ends + experts, experts < EXPERTS, 0) - starts, ROWS)
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= tile).to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    first = tl.sum(tl.where(experts == expert, starts + (tile - tiles_so_far + tiles) * ROWS, 0), 0)
    places, end = first + tl.arange(0, ROWS), tl.load(ends + expert)
    own = tl.minimum(places, end - 1).to(tl.int64)
    sources = own if index is None else tl.load(index + own)
    steps, columns = tl.arange(0, STEP), column + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    if lows is not None:
        for at in tl.static_range(0, RANK, RANKS):
            ranks = at + tl.arange(0, RANKS)
            low = tl.load(lows + own[:, None] * RANK + ranks[None, :], (ranks < RANK)[None, :], 0)
            is_thin = (ranks < RANK)[:, None] & (columns < width)[None, :]
            thin = tl.load(thins + (expert * RANK + ranks[:, None]) * width + columns[None, :], is_thin, 0)
            total = tl.dot(low, thin, total)
    left = rows + sources[:, None] * inputs + steps[None, :]
    for at in range(0, inputs, STEP):
        if TRANSPOSES:
            right = matrices.load([expert, column, at]).reshape(COLUMNS, STEP).T
        else:
            right = matrices.load([expert, at, column]).reshape(STEP, COLUMNS)
        total = tl.dot(tl.load(left + at, (steps < inputs - at)[None, :], 0), right, total)
    is_output = (places < end)[:, None] & (columns < width)[None, :]
    tl.store(outputs + own[:, None] * width + columns[None, :], total, is_output)


@triton.jit
def _outer_product(
    lows: tl.tensor,
    rows: tl.tensor,
    index: tl.tensor,
    ends: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    ranks, columns = tl.program_id(0) * RANKS + tl.arange(0, RANKS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_rank, is_column, expert = (ranks < RANK)[None, :], columns < width, tl.program_id(2)
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    total = tl.zeros([COLUMNS, RANKS], tl.float32)
    for at in range(start, end, STEP):
        places = at + tl.arange(0, STEP)
        own = tl.minimum(places, end - 1).to(tl.int64)
        sources = own if index is None else tl.load(index + own)
        wide = tl.load(rows + sources[:, None] * width + columns[None, :], is_column[None, :], 0)
        low = tl.load(lows + own[:, None] * RANK + ranks[None, :], (places < end)[:, None] & is_rank, 0)
        total = tl.dot(wide.T, low, total)
    tl.store(outputs + (expert * RANK + ranks[None, :]) * width + columns[:, None], total, is_column[:, None] & is_rank)
