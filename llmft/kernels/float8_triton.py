"""Triton kernels that round a matrix to fp8, from one read of memory."""

from typing import Any

import torch
import triton
import triton.language as tl

from llmft.kernels.launching import ceil_div, power_of_two

_LAUNCH = {"ROWS": 128, "COLUMNS": 128, "num_warps": 8}
_VALUES_A_WARP = 1024


def cast_into(
    values: torch.Tensor, scale: torch.Tensor, plain: torch.Tensor | None, transposed: torch.Tensor | None, limit: float
) -> None:
    """All are contiguous, but `transposed` may be some columns of a wider matrix."""
    rows, columns = values.shape
    programs = ceil_div(rows, _LAUNCH["ROWS"]) * ceil_div(columns, _LAUNCH["COLUMNS"])
    outputs = (plain is not None) + (transposed is not None)
    sizes = rows, columns, 0 if transposed is None else transposed.stride(0)
    _cast[(programs * outputs,)](values, scale, plain, transposed, *sizes, limit, outputs, **_LAUNCH)


def round_rows_into(
    parts: tuple[torch.Tensor, ...], values: torch.Tensor, units: torch.Tensor, top: float, smallest: float
) -> None:
    """A program holds a whole row in its registers."""
    widths = tuple(part.shape[1] for part in parts)
    warps = min(32, power_of_two(ceil_div(sum(widths), _VALUES_A_WARP)))
    sizes = widths, power_of_two(max(widths)), sum(widths)
    _round_row[(len(values),)](parts, values, units, *sizes, top, smallest, num_warps=warps)


@triton.jit
def _rounded(values: tl.tensor, exists: tl.tensor, scale: tl.tensor, LIMIT: tl.constexpr, DTYPE: tl.constexpr) -> Any:
    scaled = tl.load(values, exists).to(tl.float32) * tl.load(scale)
    return tl.clamp(scaled, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL).to(DTYPE)


@triton.jit
def _cast(
    values: tl.tensor,
    scale: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    LIMIT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program for each tile and output: if one stores the same fp8 values both ways, ptxas 12 garbles some."""
    tile, output = tl.program_id(0).to(tl.int64) // OUTPUTS, tl.program_id(0) % OUTPUTS
    across = tl.cdiv(width, COLUMNS)
    rows = (tile // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    at, exists = rows * width + columns, (rows < height) & (columns < width)
    if plain is not None and output == 0:
        tl.store(plain + at, _rounded(values + at, exists, scale, LIMIT, plain.dtype.element_ty), exists)
    if transposed is not None and output == OUTPUTS - 1:
        rounded = _rounded(values + at, exists, scale, LIMIT, transposed.dtype.element_ty)
        tl.store(transposed + columns * stride + rows, rounded, exists)


@triton.jit
def _round_row(
    parts: tl.tensor,
    values: tl.tensor,
    units: tl.tensor,
    WIDTHS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP: tl.constexpr,
    SMALLEST: tl.constexpr,
) -> None:
    row, largest = tl.program_id(0).to(tl.int64), tl.full([], SMALLEST, tl.float32)
    loaded: tl.tensor = ()
    for part in tl.static_range(len(parts)):
        columns = tl.arange(0, COLUMNS)
        loaded += (tl.load(parts[part] + row * WIDTHS[part] + columns, columns < WIDTHS[part], 0),)
        largest = tl.maximum(largest, tl.max(tl.abs(loaded[part])))
    # Its exponent alone, and the reciprocal of that.
    exponent = largest.to(tl.int32, bitcast=True) & 0x7F800000
    scale = (0x7F000000 - exponent).to(tl.float32, bitcast=True) * TOP
    tl.store(units + row, exponent.to(tl.float32, bitcast=True) * (1 / TOP))
    values += row * WIDTH
    for part in tl.static_range(len(parts)):
        columns = tl.arange(0, COLUMNS)
        tl.store(values + columns, (loaded[part] * scale).to(values.dtype.element_ty), columns < WIDTHS[part])
        values += WIDTHS[part]
