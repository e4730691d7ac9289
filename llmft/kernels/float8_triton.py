"""A Triton kernel that rounds a matrix to fp8 and writes it, its transpose or both, from one read of memory."""

from typing import Any

import torch
import triton
import triton.language as tl

_LAUNCH = {"ROWS": 128, "COLUMNS": 128, "num_warps": 8}


def cast_into(
    values: torch.Tensor, scale: torch.Tensor, plain: torch.Tensor | None, transposed: torch.Tensor | None, limit: float
) -> None:
    """All are contiguous."""
    rows, columns = values.shape
    programs = triton.cdiv(rows, _LAUNCH["ROWS"]) * triton.cdiv(columns, _LAUNCH["COLUMNS"])
    outputs = (plain is not None) + (transposed is not None)
    _cast[(programs * outputs,)](values, scale, plain, transposed, rows, columns, limit, outputs, **_LAUNCH)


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
        tl.store(transposed + columns * height + rows, rounded, exists)
