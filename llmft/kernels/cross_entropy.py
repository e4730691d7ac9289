"""The head and the cross-entropy in one, a chunk of positions at a time, so that all logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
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


CrossEntropyKernel = Callable[[torch.Tensor, torch.Tensor, LogitTransform], tuple[torch.Tensor, torch.Tensor]]


def chunk_size(vocab_size: int, tokens: int, device: torch.device) -> int:
    """It falls with the microbatch's tokens, so that a small budget saves this memory too."""
    rows = min(_CHUNK_LOGITS[device.type] // vocab_size, max(512, tokens // 4))
    return max(128, rows // 128 * 128)


def cross_entropy_and_gradient(
    raw: torch.Tensor, labels: torch.Tensor, transform: LogitTransform
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's cross-entropy, and its gradient by the head's output `raw`."""
    # Compiled for a known vocabulary size, this takes a third less time.
    compat.mark_static(raw, 1)
    logits = transform(raw)
    normalizer = logits.logsumexp(-1, keepdim=True)
    is_label = torch.arange(logits.shape[-1], device=logits.device) == labels.unsqueeze(1)
    gradient = ((logits - normalizer).exp() - is_label.float()) * transform.slope(logits)
    return (normalizer - logits.gather(1, labels.unsqueeze(1))).squeeze(1), gradient.to(raw.dtype)


class FusedCrossEntropy(torch.autograd.Function):
    """The head and the summed cross-entropy in one. Gradients are taken on the way, to compute logits once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        labels: torch.Tensor,
        transform: LogitTransform,
        kernel: CrossEntropyKernel,
        rows_per_chunk: int,
        own_rows: torch.Tensor | None = None,
        own_ids: Any = None,
    ) -> torch.Tensor:
        """`own_rows` train in place of the rows `own_ids` of a frozen `weight`."""
        _, weight_trains, bias_trains = ctx.needs_input_grad[:3]
        ctx.weight_dtype, weight = weight.dtype, weight.to(hidden.dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight) if weight_trains else None
        bias_gradient = weight.new_zeros(len(weight), dtype=torch.float32) if bias_trains else None
        own_gradient = None if own_rows is None else torch.zeros_like(own_rows, dtype=torch.float32)
        own_rows = None if own_rows is None else own_rows.to(hidden.dtype)
        for start in range(0, len(hidden), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            raw = nn.functional.linear(hidden[rows], weight, bias)
            if own_rows is not None:
                raw[:, own_ids] = nn.functional.linear(hidden[rows], own_rows, None if bias is None else bias[own_ids])
            losses, gradient = kernel(raw, labels[rows].clone(), transform)
            del raw
            total += losses.sum()
            torch.mm(gradient, weight, out=hidden_gradient[rows])
            if own_rows is not None and own_gradient is not None:
                hidden_gradient[rows] += gradient[:, own_ids] @ (own_rows - weight[own_ids])
                own_gradient += gradient[:, own_ids].T @ hidden[rows]
            if weight_gradient is not None:
                weight_gradient.addmm_(gradient.T, hidden[rows])
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0, dtype=torch.float32)
            del gradient
        ctx.gradients = [hidden_gradient, weight_gradient, bias_gradient, own_gradient]
        return total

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
        return hidden.mul_(factor), weight, bias, None, None, None, None, own, None
