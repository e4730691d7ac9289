"""Rotary position embeddings in one pass. Each value of a head's first half turns with its like in the second."""

from typing import Any

import torch
import triton
import triton.language as tl

from llmft.kernels.launching import ceil_div, power_of_two

_VALUES_A_TILE = 1024


def rotary(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Of `[batch, heads, tokens, head size]`. `cos` and `sin` lack the heads, and get no gradient."""
    batch, _, tokens, size = states.shape
    return _Rotary.apply(states, *(part.expand(batch, tokens, size).contiguous() for part in (cos, sin)))


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(states, cos, sin, is_backward=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_outputs: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(d_outputs, cos, sin, is_backward=True), None, None


def _turned(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_backward: bool) -> torch.Tensor:
    """In memory the tokens come first, as the products give them and attention takes them."""
    batch, heads, tokens, size = states.shape
    outputs = torch.empty_strided(
        states.shape, (tokens * heads * size, size, heads * size, 1), dtype=states.dtype, device=states.device
    )
    count, columns = batch * tokens * heads, power_of_two(size // 2)
    rows, inputs = max(1, _VALUES_A_TILE // columns), states.transpose(1, 2).contiguous()
    sizes = size // 2, rows, columns
    _turn[(ceil_div(count, rows),)](inputs, cos, sin, outputs, count, heads, int(is_backward), *sizes)
    return outputs


@triton.jit(do_not_specialize=["count", "heads", "is_backward"])
def _turn(
    inputs: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    outputs: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    is_backward: tl.tensor,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    exists = (rows < count) & (columns < HALF)
    at, angle = rows.to(tl.int64) * (2 * HALF) + columns, (rows // heads).to(tl.int64) * (2 * HALF) + columns
    first, second = _halves(inputs + at, exists, HALF)
    first_cos, second_cos = _halves(cosines + angle, exists, HALF)
    first_sin, second_sin = _halves(sines + angle, exists, HALF)
    tl.store(outputs + at, first * first_cos + second * tl.where(is_backward > 0, second_sin, -first_sin), exists)
    turned = second * second_cos + first * tl.where(is_backward > 0, -first_sin, second_sin)
    tl.store(outputs + at + HALF, turned, exists)


@triton.jit
def _halves(values: tl.tensor, exists: tl.tensor, HALF: tl.constexpr) -> Any:
    return tl.load(values, exists).to(tl.float32), tl.load(values + HALF, exists).to(tl.float32)
