"""NF4's decoding as one Triton kernel, which writes each value once."""

import torch
import triton
import triton.language as tl

from llmft.kernels.launching import ceil_div

_BLOCKS_A_PROGRAM = 32


def decode_in_triton(codes: torch.Tensor, scales: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """All tensors must be contiguous."""
    weight = scales.new_empty(len(codes), 2 * codes.shape[1])
    _decode[(ceil_div(scales.numel(), _BLOCKS_A_PROGRAM),)](
        codes, scales, table, weight, scales.numel(), BYTES=codes.shape[1] // scales.shape[1], BLOCKS=_BLOCKS_A_PROGRAM
    )
    return weight


@triton.jit(do_not_specialize=["block_count"])
def _decode(
    codes: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    block_count: tl.tensor,
    BYTES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = (tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    is_block = block < block_count
    pairs = tl.load(codes + block * BYTES + tl.arange(0, BYTES)[None, :], is_block, 0).to(tl.int32)
    values = tl.interleave(tl.load(table + (pairs >> 4)), tl.load(table + (pairs & 15)))
    values *= tl.load(scales + block, is_block, 0).to(tl.float32)
    tl.store(weights + block * 2 * BYTES + tl.arange(0, 2 * BYTES)[None, :], values, is_block)
