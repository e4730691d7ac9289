"""A Triton kernel that rounds a matrix to fp8 and writes it, its transpose or both, from one read."""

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
    _cast[(programs,)](values, scale, plain, transposed, rows, columns, limit, **_LAUNCH)


@triton.jit
def _cast(
    values: tl.tensor,
    scale: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    rows = (program // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (program % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    exists = (rows < height) & (columns < width)
    tile = tl.load(values + rows * width + columns, exists).to(tl.float32) * tl.load(scale)
    tile = tl.clamp(tile, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if plain is not None:
        tl.store(plain + rows * width + columns, tile.to(plain.dtype.element_ty), exists)
    if transposed is not None:
        tl.store(transposed + columns * height + rows, tile.to(transposed.dtype.element_ty), exists)
