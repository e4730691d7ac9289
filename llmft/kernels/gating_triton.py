"""The middle of a gated MLP, `activation(gate) * up`, in one pass. With LoRA, the thin products at that width too.

Tensors are contiguous. `factors` are `[3, width, rank]`: the gate's and up's second factors, and the first of the layer
that follows. `lows` have the rank's columns for each in turn. Arguments of None are compiled away.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from llmft.kernels.cards import is_on_hopper
from llmft.kernels.launching import ceil_div, power_of_two

# A program has ROWS x COLUMNS, and takes STEP columns at a time in forward, and STEP rows in backward.
# Its loads run AHEAD by so many steps. As tuned on an H200.
_PLAIN_FORWARD = {"ROWS": 4, "COLUMNS": 512, "STEP": 512, "num_warps": 8, "AHEAD": 1}
_PLAIN_BACKWARD = {"ROWS": 4, "COLUMNS": 512, "STEP": 4, "num_warps": 8, "AHEAD": 1}
_FORWARD = {"ROWS": 64, "COLUMNS": 1024, "STEP": 64, "num_warps": 4, "AHEAD": 3}
_BACKWARD = {"ROWS": 1024, "COLUMNS": 64, "STEP": 64, "num_warps": 4, "AHEAD": 3}


def gated(gate: torch.Tensor, up: torch.Tensor, is_gelu: bool) -> torch.Tensor:
    return _Gated.apply(gate.contiguous(), up.contiguous(), is_gelu)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, is_gelu: bool) -> torch.Tensor:
        output, ctx.is_gelu = torch.empty_like(gate), is_gelu
        programs, sizes = _grid(gate, _PLAIN_FORWARD)
        _forward[programs](gate, up, output, None, None, None, *sizes, is_gelu, 0, 0, **_PLAIN_FORWARD)
        ctx.save_for_backward(gate, up)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(up)
        programs, sizes = _grid(gate, _PLAIN_BACKWARD)
        tensors = gate, up, d_output.contiguous(), d_gate, d_up, None, None, None, None
        _backward[programs](*tensors, *sizes, ctx.is_gelu, 0, 0, **_PLAIN_BACKWARD)
        return d_gate, d_up, None


def adapted(
    gate: torch.Tensor, up: torch.Tensor, lows: torch.Tensor, factors: torch.Tensor, is_gelu: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, from the frozen weights' `gate` and `up`, and its product with the last factor."""
    (programs, sizes), ranks = _grid(gate, _FORWARD), _ranks(factors)
    output, strips = torch.empty_like(gate), ceil_div(sizes[1], _FORWARD["COLUMNS"])
    sums = gate.new_empty(strips, len(gate), ranks[0], dtype=torch.float32)
    _forward[programs](gate, up, output, lows, factors, sums, *sizes, is_gelu, *ranks, **_FORWARD)
    return output, sums.sum(0).to(gate.dtype)


def adapted_gradients(
    gate: torch.Tensor,
    up: torch.Tensor,
    d_output: torch.Tensor,
    lows: torch.Tensor,
    factors: torch.Tensor,
    is_gelu: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """By the gate, up, their lows and the factors. The first takes the place of the frozen weight's `d_output`.

    The last of `lows` is the gradient of `adapted`'s second result. No sum depends on the programs' order.
    """
    (programs, (tokens, width)), ranks = _grid(gate, _BACKWARD), _ranks(factors)
    strips, bands = ceil_div(width, _BACKWARD["COLUMNS"]), ceil_div(tokens, _BACKWARD["ROWS"])
    d_up, d_lows = torch.empty_like(up), gate.new_empty(strips, tokens, 2 * ranks[0])
    d_factors = gate.new_empty(bands, *factors.shape, dtype=torch.float32)
    tensors = gate, up, d_output, d_output, d_up, lows, factors, d_lows, d_factors
    # Other cards have less shared memory.
    launch = _BACKWARD if is_on_hopper(gate) else _BACKWARD | {"AHEAD": 2}
    _backward[programs](*tensors, tokens, width, is_gelu, *ranks, **launch)
    return d_output, d_up, d_lows.sum(0, dtype=gate.dtype), d_factors.sum(0).to(gate.dtype)


def _grid(gate: torch.Tensor, launch: dict[str, int]) -> tuple[tuple[int], tuple[int, int]]:
    tokens, width = gate.numel() // gate.shape[-1], gate.shape[-1]
    return (ceil_div(tokens, launch["ROWS"]) * ceil_div(width, launch["COLUMNS"]),), (tokens, width)


def _ranks(factors: torch.Tensor) -> tuple[int, int]:
    """The rank, and what a product pads it to."""
    return factors.shape[2], max(16, power_of_two(factors.shape[2]))


@triton.jit
def _sigmoid(gate: tl.tensor, IS_GELU: tl.constexpr) -> Any:
    """SiLU and GELU's tanh form are both the gate times a sigmoid. With that comes the slope of its argument."""
    argument, slope = gate, 1.0
    if IS_GELU:
        argument = gate * (1.5957691216 + 0.0713548163 * gate * gate)
        slope = 1.5957691216 + 0.2140644488 * gate * gate
    # Half the instructions of a division.
    root = tl.rsqrt(1 + tl.exp2(argument * -1.4426950409))
    return root * root, slope


@triton.jit
def _thin(
    values: tl.tensor, rows: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr
) -> Any:
    """Pointers to some rows of a thin matrix, and which of them exist."""
    ranks = tl.arange(0, RANKS)[None, :]
    return values + rows[:, None] * STRIDE + ranks, (rows < count)[:, None] & (ranks < RANK)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    gates: tl.tensor,
    ups: tl.tensor,
    outputs: tl.tensor,
    lows: tl.tensor,
    factors: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    IS_GELU: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    strip, band = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS), tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
    rows = band.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if lows is not None:
        low, is_low = _thin(lows, rows, tokens, 2 * RANK, RANK, RANKS)
        gate_low, up_low = tl.load(low, is_low, 0), tl.load(low + RANK, is_low, 0)
        total = tl.zeros([ROWS, RANKS], tl.float32)
    for step in tl.range(COLUMNS // STEP, num_stages=AHEAD):
        columns = strip * COLUMNS + step * STEP + tl.arange(0, STEP)
        at, exists = rows[:, None] * WIDTH + columns[None, :], (rows < tokens)[:, None] & (columns < WIDTH)[None, :]
        gate, up = tl.load(gates + at, exists, 0).to(tl.float32), tl.load(ups + at, exists, 0).to(tl.float32)
        if lows is not None:
            factor, is_factor = _thin(factors, columns, WIDTH, RANK, RANK, RANKS)
            gate = tl.dot(gate_low, tl.load(factor, is_factor, 0).T, gate)
            up = tl.dot(up_low, tl.load(factor + WIDTH * RANK, is_factor, 0).T, up)
        sigmoid, _ = _sigmoid(gate, IS_GELU)
        output = (gate * sigmoid * up).to(outputs.dtype.element_ty)
        tl.store(outputs + at, output, exists)
        if lows is not None:
            total = tl.dot(output, tl.load(factor + 2 * WIDTH * RANK, is_factor, 0), total)
    if lows is not None:
        own, is_own = _thin(sums + strip.to(tl.int64) * tokens * RANK, rows, tokens, RANK, RANK, RANKS)
        tl.store(own, total, is_own)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    gates: tl.tensor,
    ups: tl.tensor,
    d_outputs: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    lows: tl.tensor,
    factors: tl.tensor,
    d_lows: tl.tensor,
    d_factors: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    IS_GELU: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    strip, band = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS), tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)
    dtype: tl.constexpr = gates.dtype.element_ty
    if lows is not None:
        factor, is_factor = _thin(factors, columns, WIDTH, RANK, RANK, RANKS)
        gate_factor, up_factor = tl.load(factor, is_factor, 0), tl.load(factor + WIDTH * RANK, is_factor, 0)
        last_factor = tl.load(factor + 2 * WIDTH * RANK, is_factor, 0)
        gate_total = tl.zeros([COLUMNS, RANKS], tl.float32)
        up_total, last_total = gate_total, gate_total
    # Within a band, offsets fit in 32 bits, which spares registers.
    start, count = band.to(tl.int64) * ROWS, tl.minimum(ROWS, tokens - band * ROWS)
    gates, ups, d_outputs = gates + start * WIDTH, ups + start * WIDTH, d_outputs + start * WIDTH
    d_gates, d_ups, first_sum = d_gates + start * WIDTH, d_ups + start * WIDTH, strip.to(tl.int64) * tokens + start
    for first in tl.range(0, count, STEP, num_stages=AHEAD):
        rows = first + tl.arange(0, STEP)
        at, exists = rows[:, None] * WIDTH + columns[None, :], (rows < count)[:, None] & (columns < WIDTH)[None, :]
        gate, up = tl.load(gates + at, exists, 0).to(tl.float32), tl.load(ups + at, exists, 0).to(tl.float32)
        d_output = tl.load(d_outputs + at, exists, 0).to(tl.float32)
        if lows is not None:
            low, is_low = _thin(lows + start * 3 * RANK, rows, count, 3 * RANK, RANK, RANKS)
            gate_low, up_low = tl.load(low, is_low, 0), tl.load(low + RANK, is_low, 0)
            d_last_low = tl.load(low + 2 * RANK, is_low, 0)
            gate, up = tl.dot(gate_low, gate_factor.T, gate), tl.dot(up_low, up_factor.T, up)
            d_output = tl.dot(d_last_low, last_factor.T, d_output)
        sigmoid, slope = _sigmoid(gate, IS_GELU)
        active = gate * sigmoid
        d_gate = (d_output * up * (sigmoid + active * (1 - sigmoid) * slope)).to(dtype)
        d_up = (d_output * active).to(dtype)
        tl.store(d_gates + at, d_gate, exists)
        tl.store(d_ups + at, d_up, exists)
        if lows is not None:
            last_total = tl.dot((active * up).to(dtype).T, d_last_low, last_total)
            gate_total, up_total = tl.dot(d_gate.T, gate_low, gate_total), tl.dot(d_up.T, up_low, up_total)
            own, _ = _thin(d_lows + first_sum * 2 * RANK, rows, count, 2 * RANK, RANK, RANKS)
            tl.store(own, tl.dot(d_gate, gate_factor), is_low)
            tl.store(own + RANK, tl.dot(d_up, up_factor), is_low)
    if lows is not None:
        total, _ = _thin(d_factors + band.to(tl.int64) * 3 * WIDTH * RANK, columns, WIDTH, RANK, RANK, RANKS)
        tl.store(total, gate_total, is_factor)
        tl.store(total + WIDTH * RANK, up_total, is_factor)
        tl.store(total + 2 * WIDTH * RANK, last_total, is_factor)
