"""Adam's moments in a byte each, and the step on them in plain torch.

A block is up to `BLOCK` neighbours within one row, so that sharding by rows never splits one. With `scale` its own:

    sqrt(v)     = scale * (code / 255) ** 4        reaches down to 2e-10 of the block's largest
    m / sqrt(v) = scale * (code / 127) ** 2, signed

The ratio is stored in place of m because it is near 1 however small a weight's gradients are beside its neighbours'.
"""

import math
from typing import NamedTuple

import torch

BLOCK = 128
# Rounding to the nearest code would swallow v's change of 0.1% a step. So the threshold moves with the step and the
# column, by irrational fractions of the period: that is unbiased over time, and the same on any world size.
DITHER_PERIOD, DITHER_PER_STEP, DITHER_PER_COLUMN = 65536, 40503, 27145
# Few enough values for a step's intermediate results to stay in a CPU's cache.
_VALUES_AT_ONCE = {"cpu": 2**17, "cuda": 2**24}
_TINY = torch.finfo(torch.float32).tiny


class Moments(NamedTuple):
    """The codes are `[rows, columns]` and the scales `[rows, blocks]`."""

    ratio_codes: torch.Tensor
    ratio_scales: torch.Tensor
    root_codes: torch.Tensor
    root_scales: torch.Tensor


class Coefficients(NamedTuple):
    """One AdamW step's numbers, with the bias corrections folded in."""

    beta1: float
    beta2: float
    weight_factor: float
    step_size: float
    eps: float
    dither_phase: int

    @classmethod
    def of_step(cls, step: int, lr: float, betas: tuple[float, float], eps: float, decay: float) -> "Coefficients":
        root_correction = math.sqrt(1 - betas[1] ** step)
        return cls(
            beta1=float(betas[0]),
            beta2=float(betas[1]),
            weight_factor=1.0 - lr * decay,
            step_size=lr * root_correction / (1 - betas[0] ** step),
            eps=eps * root_correction,
            dither_phase=step * DITHER_PER_STEP % DITHER_PERIOD,
        )


def decode(moments: Moments) -> tuple[torch.Tensor, torch.Tensor]:
    """m and sqrt(v), as `[rows, blocks, BLOCK]` with zeros after the end of each row."""
    root = _roots(_in_blocks(moments.root_codes), moments.root_scales.unsqueeze(-1))
    ratio = _in_blocks(moments.ratio_codes)
    return ratio.mul_(ratio.abs()).mul_(moments.ratio_scales.unsqueeze(-1) / 127**2).mul_(root), root


def step_in_torch(weight: torch.Tensor, gradient: torch.Tensor, moments: Moments, by: Coefficients) -> None:
    """Updates the `[rows, columns]` weight and its moments in place."""
    columns = torch.arange(moments.root_scales.shape[1] * BLOCK, device=weight.device).view(-1, BLOCK)
    dither = (by.dither_phase + columns * DITHER_PER_COLUMN) % DITHER_PERIOD / DITHER_PERIOD
    rows = max(1, _VALUES_AT_ONCE[weight.device.type] // weight.shape[1])
    for weights, gradients, *parts in zip(
        *(tensor.split(rows) for tensor in (weight, gradient, *moments)), strict=True
    ):
        blocks = _in_blocks(gradients)
        mean, root = decode(Moments(*parts))
        mean.mul_(by.beta1).add_(blocks, alpha=1 - by.beta1)
        root.square_().mul_(by.beta2).addcmul_(blocks, blocks, value=1 - by.beta2).sqrt_()
        weights.mul_(by.weight_factor).sub_(_in_rows(mean / (root + by.eps), weights), alpha=by.step_size)
        _encode(mean, root, dither, Moments(*parts))


def _encode(mean: torch.Tensor, root: torch.Tensor, dither: torch.Tensor, into: Moments) -> None:
    scales = root.amax(-1, keepdim=True)
    is_positive = root.sign()
    codes = torch.add(dither, root.div_(scales.clamp(min=_TINY)).sqrt_().sqrt_(), alpha=255).floor_().clamp_(1, 255)
    into.root_codes.copy_(_in_rows(codes * is_positive, into.root_codes))
    into.root_scales.copy_(scales.squeeze(-1))

    # Over the root as it was stored, so that the root's rounding does not reach m.
    ratio = mean.mul_(is_positive).div_(_roots(codes, scales).clamp_(min=_TINY))
    sizes = ratio.abs()
    scales = sizes.amax(-1, keepdim=True)
    codes = torch.add(dither, sizes.div_(scales.clamp(min=_TINY)).sqrt_(), alpha=127).floor_().clamp_(max=127)
    into.ratio_codes.copy_(_in_rows(codes.copysign_(ratio), into.ratio_codes))
    into.ratio_scales.copy_(scales.squeeze(-1))


def _roots(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return codes.mul_(1 / 255).square_().square_().mul_(scales)


def _in_blocks(rows: torch.Tensor) -> torch.Tensor:
    missing = -rows.shape[1] % BLOCK
    return (torch.nn.functional.pad(rows, (0, missing)) if missing else rows).float().unflatten(1, (-1, BLOCK))


def _in_rows(blocks: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return blocks.flatten(1)[:, : like.shape[1]]
