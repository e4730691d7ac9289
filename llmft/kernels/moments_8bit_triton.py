"""The step of `moments_8bit` as one Triton kernel, which reads and writes each value once."""

import torch
import triton
import triton.language as tl

from llmft.kernels.launching import ceil_div
from llmft.kernels.moments_8bit import BLOCK, DITHER_PER_COLUMN, DITHER_PERIOD, Coefficients, Moments

_BLOCKS_A_PROGRAM = 16


def step_in_triton(weight: torch.Tensor, gradient: torch.Tensor, moments: Moments, by: Coefficients) -> None:
    """All tensors must be contiguous."""
    blocks = moments.root_scales.numel()
    _step[(ceil_div(blocks, _BLOCKS_A_PROGRAM),)](
        weight,
        gradient,
        *moments,
        *by,
        # From the host: in fp32, 1 - 0.999 is off by 1e-5.
        1 - by.beta1,
        1 - by.beta2,
        blocks,
        weight.shape[1],
        BLOCK=BLOCK,
        BLOCKS=_BLOCKS_A_PROGRAM,
        PERIOD=DITHER_PERIOD,
        PER_COLUMN=DITHER_PER_COLUMN,
        num_warps=4,
    )


@triton.jit
def _roots(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    shares = codes * (1 / 255)
    squares = shares * shares
    return squares * squares * scales[:, None]


@triton.jit
def _shares(sizes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return sizes * (1 / tl.where(scales > 1.2e-38, scales, 1.0))[:, None]


@triton.jit(do_not_specialize=["dither_phase", "block_count"])
def _step(
    weights: tl.tensor,
    gradients: tl.tensor,
    ratio_codes: tl.tensor,
    ratio_scales: tl.tensor,
    root_codes: tl.tensor,
    root_scales: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    weight_factor: tl.tensor,
    step_size: tl.tensor,
    eps: tl.tensor,
    dither_phase: tl.tensor,
    gradient_share: tl.tensor,
    square_share: tl.tensor,
    block_count: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    PERIOD: tl.constexpr,
    PER_COLUMN: tl.constexpr,
) -> None:
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    blocks_a_row = tl.cdiv(columns, BLOCK)
    column = (block % blocks_a_row * BLOCK)[:, None] + tl.arange(0, BLOCK)[None, :]
    place = ((block // blocks_a_row).to(tl.int64) * columns)[:, None] + column
    is_block = block < block_count
    is_value = is_block[:, None] & (column < columns)

    gradient = tl.load(gradients + place, is_value, 0).to(tl.float32)
    root = _roots(tl.load(root_codes + place, is_value, 0).to(tl.float32), tl.load(root_scales + block, is_block, 0))
    ratio = tl.load(ratio_codes + place, is_value, 0).to(tl.float32)
    mean = ratio * tl.abs(ratio) * (tl.load(ratio_scales + block, is_block, 0) * (1 / 16129))[:, None] * root
    mean = mean * beta1 + gradient * gradient_share
    root = tl.sqrt(root * root * beta2 + gradient * gradient * square_share)
    weight = tl.load(weights + place, is_value, 0).to(tl.float32)
    tl.store(weights + place, weight * weight_factor - step_size * (mean / (root + eps)), is_value)

    dither = ((dither_phase + (column & (PERIOD - 1)) * PER_COLUMN) & (PERIOD - 1)).to(tl.float32) * (1 / PERIOD)
    scales = tl.max(root, 1)
    codes = tl.minimum(tl.maximum(tl.floor(tl.sqrt(tl.sqrt(_shares(root, scales))) * 255 + dither), 1.0), 255.0)
    tl.store(root_codes + place, tl.where(root > 0, codes, 0.0).to(tl.int32).to(tl.uint8), is_value)
    tl.store(root_scales + block, scales, is_block)

    ratio = tl.where(root > 0, mean, 0.0) / tl.where(root > 0, _roots(codes, scales), 1.0)
    scales = tl.max(tl.abs(ratio), 1)
    codes = tl.minimum(tl.floor(tl.sqrt(_shares(tl.abs(ratio), scales)) * 127 + dither), 127.0)
    tl.store(ratio_codes + place, tl.where(ratio < 0, -codes, codes).to(tl.int32).to(tl.int8), is_value)
    tl.store(ratio_scales + block, scales, is_block)
