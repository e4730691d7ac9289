"""The short convolution as Triton kernels. Tensors are contiguous, and the cache serves a token's neighbours."""

from typing import Any

import torch
import triton
import triton.language as tl

from llmft.kernels.launching import ceil_div

_LAUNCH = {"ROWS": 8, "COLUMNS": 256, "num_warps": 4}
# In backward a program sums the weights' gradient over so many times its rows.
_TURNS = 16


def forward(tensors: list[torch.Tensor], dilation: int, has_silu: bool) -> torch.Tensor:
    rows, weight, bias, positions = tensors
    outputs, sizes = torch.empty_like(rows), (*rows.shape, weight.shape[1], dilation)
    _convolve[_programs(rows)](rows, weight, bias, positions, outputs, *sizes, has_silu, False, **_LAUNCH)
    return outputs


def gradients(tensors: list[torch.Tensor], dilation: int, has_silu: bool) -> list[torch.Tensor]:
    rows, weight, _, positions, _ = tensors
    d_sums, d_rows, sizes = torch.empty_like(rows), torch.empty_like(rows), (*rows.shape, weight.shape[1], dilation)
    programs = _programs(rows, _TURNS)
    parts = weight.new_empty(programs[0], weight.shape[1] + 1, weight.shape[0])
    _sums_gradient[programs](*tensors, d_sums, parts, *sizes, has_silu, _TURNS, **_LAUNCH)
    _convolve[_programs(rows)](d_sums, weight, None, positions, d_rows, *sizes, False, True, **_LAUNCH)
    totals = parts.sum(0)
    return [d_rows, totals[:-1].T.clone(memory_format=torch.contiguous_format), totals[-1].clone()]


def _programs(rows: torch.Tensor, turns: int = 1) -> tuple[int, int]:
    return ceil_div(len(rows), _LAUNCH["ROWS"] * turns), ceil_div(rows.shape[1], _LAUNCH["COLUMNS"])


@triton.jit
def _neighbours(
    rows: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    BY: tl.constexpr,
) -> Any:
    """The rows that lie `BY` tokens further on, or zeros where that is in another example."""
    later = places + max(BY, 0)
    is_near = tl.load(positions + later, later < tokens, -1) >= max(BY, -BY)
    addresses = rows + (places + BY).to(tl.int64)[:, None] * CHANNELS + columns[None, :]
    return tl.load(addresses, is_near[:, None] & (columns < CHANNELS)[None, :], 0).to(tl.float32)


@triton.jit
def _sums(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    columns: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
) -> Any:
    total = tl.zeros([places.shape[0], columns.shape[0]], tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, columns < CHANNELS, 0)[None, :]
    for tap in tl.static_range(TAPS):
        factors = tl.load(weight + columns * TAPS + tap, columns < CHANNELS, 0)[None, :]
        total += _neighbours(rows, positions, places, columns, tokens, CHANNELS, (TAPS - 1 - tap) * STRIDE) * factors
    return total


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SILU: tl.constexpr,
    BACKWARDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    places, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    STRIDE: tl.constexpr = DILATION if BACKWARDS else -DILATION
    total = _sums(rows, weight, bias, positions, places, columns, tokens, CHANNELS, TAPS, STRIDE)
    if SILU:
        total *= tl.sigmoid(total)
    exists = (places < tokens)[:, None] & (columns < CHANNELS)[None, :]
    tl.store(outputs + places.to(tl.int64)[:, None] * CHANNELS + columns[None, :], total, exists)


@triton.jit(do_not_specialize=["tokens"])
def _sums_gradient(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    d_outputs: tl.tensor,
    d_sums: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SILU: tl.constexpr,
    TURNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """It also writes its own part of each tap's gradient, and then of the bias's."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    totals = (tl.zeros([ROWS, COLUMNS], tl.float32),) * (TAPS + 1)
    for turn in range(TURNS):
        places = (tl.program_id(0) * TURNS + turn) * ROWS + tl.arange(0, ROWS)
        gradient = _neighbours(d_outputs, positions, places, columns, tokens, CHANNELS, 0)
        if SILU:
            total = _sums(rows, weight, bias, positions, places, columns, tokens, CHANNELS, TAPS, -DILATION)
            gate = tl.sigmoid(total)
            gradient *= gate * (1 + total * (1 - gate))
        exists = (places < tokens)[:, None] & (columns < CHANNELS)[None, :]
        tl.store(d_sums + places.to(tl.int64)[:, None] * CHANNELS + columns[None, :], gradient, exists)
        more = ()
        for tap in tl.static_range(TAPS):
            earlier = _neighbours(rows, positions, places, columns, tokens, CHANNELS, (tap + 1 - TAPS) * DILATION)
            more += (totals[tap] + gradient * earlier,)  # type: ignore[assignment]
        totals = more + (totals[TAPS] + gradient,)  # noqa: RUF005
    for tap in tl.static_range(TAPS + 1):
        tl.store(
            parts + (tl.program_id(0) * (TAPS + 1) + tap) * CHANNELS + columns,
            tl.sum(totals[tap], 0),
            columns < CHANNELS,
        )
