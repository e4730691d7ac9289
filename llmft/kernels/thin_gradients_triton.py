"""Both of an adapter's products with the gradient of its layer's output, in one pass over that gradient."""

import torch
import triton
import triton.language as tl

from llmft.kernels.launching import ceil_div, power_of_two

# A program has ROWS x COLUMNS of the gradient, and takes STEP rows at a time. As tuned on an H100.
_LAUNCH = {"ROWS": 1024, "COLUMNS": 512, "STEP": 64, "num_warps": 8, "num_stages": 3}


def thin_gradients(gradient: torch.Tensor, up: torch.Tensor, low: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`gradient @ up` and `gradient.T @ low`, of contiguous tensors. No sum depends on the programs' order."""
    (tokens, width), rank = gradient.shape, up.shape[1]
    programs = ceil_div(width, _LAUNCH["COLUMNS"]), ceil_div(tokens, _LAUNCH["ROWS"])
    sums = [low.new_empty(*sizes, rank, dtype=torch.float32) for sizes in zip(programs, (tokens, width), strict=True)]
    _both[programs](gradient, up, low, *sums, tokens, width, rank, max(16, power_of_two(rank)), **_LAUNCH)
    return sums[0].sum(0).to(low.dtype), sums[1].sum(0).to(up.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _both(
    gradients: tl.tensor,
    ups: tl.tensor,
    lows: tl.tensor,
    d_lows: tl.tensor,
    d_ups: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    strip, band, ranks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, RANKS)[None, :]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    is_up = (columns < width)[:, None] & (ranks < RANK)
    up, total = tl.load(ups + columns[:, None] * RANK + ranks, is_up, 0), tl.zeros([COLUMNS, RANKS], tl.float32)
    for at in range(band * ROWS, tl.minimum((band + 1) * ROWS, tokens), STEP):
        rows = (at + tl.arange(0, STEP)).to(tl.int64)[:, None]
        is_low = (rows < tokens) & (ranks < RANK)
        gradient = tl.load(gradients + rows * width + columns[None, :], (rows < tokens) & (columns < width)[None, :], 0)
        total = tl.dot(gradient.T, tl.load(lows + rows * RANK + ranks, is_low, 0), total)
        tl.store(d_lows + (strip * tokens + rows) * RANK + ranks, tl.dot(gradient, up), is_low)
    tl.store(d_ups + (band * width + columns[:, None]) * RANK + ranks, total, is_up)
