"""An RMS norm that reads and writes each value once, and keeps only its input for backward."""

from typing import Any

import torch
import triton
import triton.language as tl

_VALUES_A_TILE = 4096
# Each adds up the weight's gradient over its tiles, so no sum depends on the programs' order.
_MOST_PROGRAMS = 1024


def rms_norm(states: torch.Tensor, weight: torch.Tensor, eps: float, offset: int) -> torch.Tensor:
    """Over the last dimension, times `weight + offset`. It computes in fp32, and gives the input's type."""
    return _Norm.apply(states.contiguous(), weight.float(), eps, float(offset))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, eps: float, offset: float) -> torch.Tensor:
        count, tiles, launch = _launch(states)
        outputs, ctx.settings = torch.empty_like(states), (eps, offset)
        _forward[(tiles,)](states, weight, outputs, count, eps, offset, **launch)
        ctx.save_for_backward(states, weight)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        count, tiles, launch = _launch(states)
        d_states, trains = torch.empty_like(states), ctx.needs_input_grad[1]
        programs = min(tiles, _MOST_PROGRAMS) if trains else tiles
        sums = weight.new_empty(programs, len(weight)) if trains else None
        _backward[(programs,)](states, weight, d_outputs.contiguous(), d_states, sums, count, *ctx.settings, **launch)
        return d_states, None if sums is None else sums.sum(0), None, None


def _launch(states: torch.Tensor) -> tuple[int, int, dict[str, int]]:
    width = states.shape[-1]
    count, columns = states.numel() // width, triton.next_power_of_2(width)
    rows = max(1, _VALUES_A_TILE // columns)
    return count, triton.cdiv(count, rows), {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": 8}


@triton.jit
def _tile(number: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    rows, columns = (number.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    return rows * WIDTH + columns, (rows < count) & (columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _forward(
    inputs: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at, exists = _tile(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    columns = tl.arange(0, COLUMNS)[None, :]
    states, weight = tl.load(inputs + at, exists, 0).to(tl.float32), tl.load(weights + columns, columns < WIDTH, 0)
    scale = tl.rsqrt(tl.sum(states * states, 1, keep_dims=True) / WIDTH + eps)
    tl.store(outputs + at, states * scale * (weight + offset), exists)


@triton.jit(do_not_specialize=["count"])
def _backward(
    inputs: tl.tensor,
    weights: tl.tensor,
    d_outputs: tl.tensor,
    d_inputs: tl.tensor,
    d_weights: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    weight = (tl.load(weights + columns, columns < WIDTH, 0) + offset)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for number in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        at, exists = _tile(tl.cast(number, tl.int64), count, WIDTH, ROWS, COLUMNS)
        states = tl.load(inputs + at, exists, 0).to(tl.float32)
        d_output = tl.load(d_outputs + at, exists, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(states * states, 1, keep_dims=True) / WIDTH + eps)
        normed, d_normed = states * scale, d_output * weight
        along = tl.sum(normed * d_normed, 1, keep_dims=True) / WIDTH
        tl.store(d_inputs + at, (d_normed - normed * along) * scale, exists)
        total += tl.where(exists, d_output * normed, 0)
    if d_weights is not None:
        tl.store(d_weights + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
