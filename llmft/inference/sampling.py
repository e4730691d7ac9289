"""Draws tokens by each row's own seed, so that neither its neighbours nor torch's random state have a say."""

import torch
from torch import nn

_BLOCK = 256
# Those of SplitMix64, as signed numbers.
_STRIDE, _FACTORS = -0x61C8864680B583EB, (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
_BITS = 23


def draw(logits: torch.Tensor, seeds: torch.Tensor, step: int) -> torch.Tensor:
    """A race among blocks of tokens, and then one within the winner. Rounding hardly ever changes who wins a race."""
    chances = logits.softmax(1, dtype=torch.float32)
    if spare := -chances.shape[1] % _BLOCK:
        chances = nn.functional.pad(chances, (0, spare))
    blocks = chances.unflatten(1, (-1, _BLOCK))
    waits = _exponential(seeds, step, blocks.shape[1] + _BLOCK)
    block = (blocks.sum(2) / waits[:, _BLOCK:]).argmax(1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    return block * _BLOCK + (within / waits[:, :_BLOCK]).argmax(1)


def _exponential(seeds: torch.Tensor, step: int, count: int) -> torch.Tensor:
    bits = seeds[:, None] + torch.arange(step * count, (step + 1) * count, device=seeds.device) * _STRIDE
    for shift, factor in zip((30, 27), _FACTORS, strict=True):
        bits = (bits ^ _high(bits, 64 - shift)) * factor
    return -((_high(bits, _BITS) + 0.5) * 2.0**-_BITS).log()


def _high(bits: torch.Tensor, count: int) -> torch.Tensor:
    return (bits >> (64 - count)) & (2**count - 1)
