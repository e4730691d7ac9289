"""The head and the cross-entropy in one, a chunk of positions at a time, so that all logits never exist at once."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from llmft.runtime import compat

# Logits in a chunk. On a GPU, smaller chunks would spend their time adding up the head's gradient.
_CHUNK_LOGITS = {"cuda": 2**29, "cpu": 2**25}


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: multiply by `scale`, then squash softly into +-`cap`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: torch.Tensor) -> torch.Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def slope(self, logits: torch.Tensor) -> torch.Tensor | float:
        """The derivative where the transform gave `logits`."""
        return self.scale if self.cap is None else self.scale * (1 - (logits / self.cap).square())


CrossEntropyKernel = Callable[[torch.Tensor, torch.Tensor, LogitTransform, bool], tuple[torch.Tensor, Any]]


def chunk_size(vocab_size: int, tokens: int, device: torch.device) -> int:
    """It falls with the microbatch's tokens, so that a small budget saves this memory too."""
    rows = min(_CHUNK_LOGITS[device.type] // vocab_size, max(512, tokens // 4))
    return max(128, rows // 128 * 128)


def cross_entropy_and_gradient(
    raw: torch.Tensor, labels: torch.Tensor, transform: LogitTransform, with_gradient: bool = True
) -> tuple[torch.Tensor, Any]:
    """Each row's cross-entropy, and perhaps its gradient by the head's output `raw`."""
    # Compiled for a known vocabulary size, this takes a third less time.
    compat.mark_static(raw, 1)
    logits = transform(raw)
    normalizer = logits.logsumexp(-1, keepdim=True)
    losses = (normalizer - logits.gather(1, labels.unsqueeze(1))).squeeze(1)
    if not with_gradient:
        return losses, None
    is_label = torch.arange(logits.shape[-1], device=logits.device) == labels.unsqueeze(1)
    gradient = ((logits - normalizer).exp() - is_label.float()) * transform.slope(logits)
    return losses, gradient.to(raw.dtype)


def chunk_edges(counts: Sequence[int], most: int) -> list[int]:
    """For runs of so many targets. Only a run that is longer than a chunk is cut."""
    edges = [0]
    for start, end in itertools.pairwise(itertools.accumulate(counts, initial=0)):
        if end - edges[-1] > most:
            edges += range(start if start > edges[-1] else start + most, end, most)
    return [*edges, sum(counts)]


@dataclass(frozen=True)
class Chunks:
    """How to go through the targets."""

    transform: LogitTransform
    kernel: CrossEntropyKernel
    edges: Sequence[int]
    own_ids: Any = None
    """Those of a frozen head's rows that others train in place of."""
    weigh: Callable[[slice, torch.Tensor], torch.Tensor] | None = None
    """From a chunk's place and its losses, each one's factor in the gradients."""

    def sweep(self, inputs: Sequence[Any], wanted: Sequence[bool]) -> tuple[torch.Tensor, list[Any]]:
        """Each target's loss, and the `wanted` gradients of their sum."""
        hidden, weight, bias, own_rows, labels = inputs
        weight, d_own = weight.to(hidden.dtype), torch.zeros_like(own_rows, dtype=torch.float32) if wanted[3] else None
        own_rows = None if own_rows is None else own_rows.to(hidden.dtype)
        losses, ids = hidden.new_empty(len(hidden), dtype=torch.float32), self.own_ids
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_weight = torch.zeros_like(weight) if wanted[1] else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if wanted[2] else None
        for rows in (slice(start, end) for start, end in itertools.pairwise(self.edges) if start < end):
            states = hidden[rows]
            raw = nn.functional.linear(states, weight, bias)
            if own_rows is not None:
                raw[:, ids] = nn.functional.linear(states, own_rows, None if bias is None else bias[ids])
            losses[rows], gradient = self.kernel(raw, labels[rows].clone(), self.transform, any(wanted))
            del raw
            factors = None if self.weigh is None else self.weigh(rows, losses[rows]).unsqueeze(1)
            if d_hidden is not None:
                torch.mm(gradient, weight, out=d_hidden[rows])
                if own_rows is not None:
                    d_hidden[rows] += gradient[:, ids] @ (own_rows - weight[ids])
                if factors is not None:
                    d_hidden[rows].mul_(factors)
            if factors is not None:
                states = (states * factors).to(states.dtype)
            if d_own is not None:
                d_own += gradient[:, ids].T @ states
            if d_weight is not None:
                d_weight.addmm_(gradient.T, states)
            if d_bias is not None:
                d_bias += (gradient if factors is None else gradient * factors).sum(0, dtype=torch.float32)
            del gradient
        return losses, [d_hidden, d_weight, d_bias, d_own]


class SummedLoss(torch.autograd.Function):
    """The head and a summed loss in one. Gradients are taken on the way, to compute logits once.

    Its inputs are the hidden states, the head's weight, bias and own rows, the labels, and the `Chunks`.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        losses, ctx.gradients = inputs[-1].sweep(inputs[:-1], [True, *ctx.needs_input_grad[1:4]])
        ctx.weight_dtype = inputs[1].dtype
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Scaled in place and handed over, so a second backward pass fails rather than scaling twice.
        hidden, weight, bias, own = ctx.gradients
        del ctx.gradients
        # With a dimension of its own the factor stays fp32; as a scalar it would be rounded to bf16 first.
        factor = factor.view(1)
        if weight is not None:
            # An fp32 master's gradient is widened and scaled in one pass.
            weight = weight.mul_(factor) if weight.dtype == ctx.weight_dtype else weight * factor
        bias, own = (None if gradient is None else gradient.mul_(factor) for gradient in (bias, own))
        return hidden.mul_(factor), weight, bias, own, None, None


class TokenLosses(torch.autograd.Function):
    """The same with a loss for each target. Only a head that trains has its logits computed again in backward."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        losses, (d_hidden, *_) = inputs[-1].sweep(inputs[:-1], [True, False, False, False])
        ctx.chunks = inputs[-1]
        ctx.save_for_backward(d_hidden, *inputs[:-1])
        return losses

    @staticmethod
    def backward(ctx: Any, factors: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (d_hidden, *inputs), wanted = ctx.saved_tensors, [False, *ctx.needs_input_grad[1:4]]
        chunks = replace(ctx.chunks, weigh=lambda rows, losses: factors[rows])
        of_the_head = chunks.sweep(inputs, wanted)[1][1:] if any(wanted) else [None] * 3
        return (d_hidden * factors[:, None]).to(d_hidden.dtype), *of_the_head, None, None
