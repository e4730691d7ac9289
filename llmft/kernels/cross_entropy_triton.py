"""Cross-entropy and its gradient as one Triton kernel, which reads a row again while the cache still holds it."""

import torch
import triton
import triton.language as tl

from llmft.kernels.cross_entropy import LogitTransform
from llmft.kernels.launching import power_of_two

_LAUNCH = {"STEP": 8192, "num_warps": 8}


def cross_entropy_in_place(
    raw: torch.Tensor, labels: torch.Tensor, transform: LogitTransform, with_gradient: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `cross_entropy.cross_entropy_and_gradient`, but the gradient takes the place of the contiguous `raw`."""
    losses = raw.new_empty(len(raw), dtype=torch.float32)
    launch = _LAUNCH | {"STEP": min(_LAUNCH["STEP"], power_of_two(raw.shape[1]))}
    settings = raw.shape[1], transform.scale, transform.cap, with_gradient
    _cross_entropy[(len(raw),)](raw, labels, losses, *settings, **launch)
    return losses, raw


@triton.jit
def _logits(raw: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * SCALE
    if CAP is not None:
        # The hyperbolic tangent, which Triton lacks.
        logits = CAP * (2 * tl.sigmoid(logits * (2 / CAP)) - 1)
    return logits


@triton.jit
def _cross_entropy(
    raws: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    VOCABULARY: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WITH_GRADIENT: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row = raws + tl.program_id(0).to(tl.int64) * VOCABULARY
    label = tl.load(labels + tl.program_id(0)).to(tl.int32)
    # Finite, so that a step of nothing but masked logits adds zero.
    highest, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    for first in range(0, VOCABULARY, STEP):
        columns = first + tl.arange(0, STEP)
        logits = _logits(tl.load(row + columns, columns < VOCABULARY, 0), SCALE, CAP)
        logits = tl.where(columns < VOCABULARY, logits, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(logits))
        total = total * tl.exp(highest - new_highest) + tl.sum(tl.exp(logits - new_highest))
        highest = new_highest
    normalizer = highest + tl.log(total)
    tl.store(losses + tl.program_id(0), normalizer - _logits(tl.load(row + label), SCALE, CAP))
    tl.debug_barrier()
    # From the end, which was read last.
    for turn in range(tl.cdiv(VOCABULARY, STEP) if WITH_GRADIENT else 0):
        columns = (tl.cdiv(VOCABULARY, STEP) - 1 - turn) * STEP + tl.arange(0, STEP)
        logits = _logits(tl.load(row + columns, columns < VOCABULARY, 0, eviction_policy="evict_first"), SCALE, CAP)
        gradient = (tl.exp(logits - normalizer) - (columns == label).to(tl.float32)) * SCALE
        if CAP is not None:
            gradient *= 1 - (logits / CAP) * (logits / CAP)
        tl.store(row + columns, gradient, columns < VOCABULARY, eviction_policy="evict_first")
