"""An RMS norm that reads and writes each value once, and keeps only its input for backward."""

from typing import Any

import torch
import triton
import triton.language as tl

from llmft.kernels.launching import ceil_div, power_of_two
from llmft.kernels.normed import Normed

_VALUES_A_TILE = 4096
# Each adds up the weight's gradient over its tiles, so no sum depends on the programs' order.
_MOST_PROGRAMS = 1024


def rms_norm(states: torch.Tensor, weight: torch.Tensor, eps: float, offset: int) -> torch.Tensor:
    """Over the last dimension, times `weight + offset`. It computes in fp32, and gives the input's type."""
    return summed_and_normed(states, None, weight, eps, offset)[1]


def summed_and_normed(
    stream: torch.Tensor, added: torch.Tensor | None, weight: torch.Tensor, eps: float, offset: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`stream + added`, and its norm. Backward adds their gradients in the norm's own pass."""
    added = None if added is None else added.expand_as(stream).contiguous()
    scales = stream.new_empty(stream.numel() // len(weight), 1, dtype=torch.float32)
    states, outputs = _Norm.apply(stream.contiguous(), added, weight, scales, eps, float(offset))
    Normed(states, scales, weight, offset).stand_for(outputs)
    return states, outputs


class _Norm(torch.autograd.Function):
    """It also fills `scales`."""

    @staticmethod
    def forward(ctx: Any, stream: torch.Tensor, added: Any, weight: torch.Tensor, scales: Any, *settings: float) -> Any:
        count, tiles, launch = _launch(stream)
        sums = None if added is None else torch.empty_like(stream, dtype=torch.result_type(stream, added))
        states = stream if sums is None else sums
        outputs, ctx.settings = torch.empty_like(states), settings
        _forward[(tiles,)](stream, added, weight, sums, outputs, scales, count, *settings, **launch)
        ctx.save_for_backward(states, weight)
        ctx.set_materialize_grads(False)
        return states, outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sums: Any, d_outputs: Any) -> tuple[torch.Tensor | None, ...]:
        (states, weight), (_, adds, trains, *_) = ctx.saved_tensors, ctx.needs_input_grad
        count, tiles, launch = _launch(states)
        d_outputs = torch.zeros_like(states) if d_outputs is None else d_outputs.contiguous()
        d_sums, d_states = None if d_sums is None else d_sums.contiguous(), torch.empty_like(states)
        programs = min(tiles, _MOST_PROGRAMS) if trains else tiles
        d_weights = weight.new_empty(programs, len(weight), dtype=torch.float32) if trains else None
        _backward[(programs,)](states, weight, d_sums, d_outputs, d_states, d_weights, count, *ctx.settings, **launch)
        return d_states, d_states if adds else None, None if d_weights is None else d_weights.sum(0), *[None] * 3


def _launch(states: torch.Tensor) -> tuple[int, int, dict[str, int]]:
    width = states.shape[-1]
    count, columns = states.numel() // width, power_of_two(width)
    rows = max(1, _VALUES_A_TILE // columns)
    return count, ceil_div(count, rows), {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": 8}


@triton.jit
def _tile(number: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    rows, columns = (number.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    return rows * WIDTH + columns, (rows < count) & (columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _forward(
    inputs: tl.tensor,
    added: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    outputs: tl.tensor,
    scales: tl.tensor,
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
    if added is not None:
        rounded = (states + tl.load(added + at, exists, 0).to(tl.float32)).to(sums.dtype.element_ty)
        tl.store(sums + at, rounded, exists)
        states = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(states * states, 1, keep_dims=True) / WIDTH + eps)
    tl.store(outputs + at, states * scale * (weight.to(tl.float32) + offset), exists)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(scales + rows, scale, rows < count)


@triton.jit(do_not_specialize=["count"])
def _backward(
    inputs: tl.tensor,
    weights: tl.tensor,
    d_sums: tl.tensor,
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
    weight = (tl.load(weights + columns, columns < WIDTH, 0).to(tl.float32) + offset)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for number in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        at, exists = _tile(tl.cast(number, tl.int64), count, WIDTH, ROWS, COLUMNS)
        states = tl.load(inputs + at, exists, 0).to(tl.float32)
        d_output = tl.load(d_outputs + at, exists, 0).to(tl.float32)
        d_sum = 0 if d_sums is None else tl.load(d_sums + at, exists, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(states * states, 1, keep_dims=True) / WIDTH + eps)
        normed, d_normed = states * scale, d_output * weight
        along = tl.sum(normed * d_normed, 1, keep_dims=True) / WIDTH
        tl.store(d_inputs + at, (d_normed - normed * along) * scale + d_sum, exists)
        total += tl.where(exists, d_output * normed, 0)
    if d_weights is not None:
        tl.store(d_weights + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
