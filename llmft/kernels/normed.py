"""Spares an adapter keeping a norm's output for backward, since the norm keeps its input anyway."""

from typing import Any, NamedTuple

import torch

from llmft.runtime import compat


class Normed(NamedTuple):
    """Stands for `states * scales * (weight + offset)`."""

    states: torch.Tensor
    scales: torch.Tensor
    """As a column."""
    weight: torch.Tensor
    offset: float

    def mark(self, output: torch.Tensor) -> None:
        if torch.is_grad_enabled():
            vars(output)["normed"] = self, compat.count_edits([output])


def as_normed(rows: torch.Tensor) -> Normed | None:
    if torch.compiler.is_compiling() or "normed" not in vars(rows):
        return None
    normed, edits = vars(rows)["normed"]
    return normed if edits == compat.count_edits([rows]) else None


def keep(ctx: Any, normed: Normed | None, rows: torch.Tensor, *others: Any) -> None:
    """Saves them for backward, with the norm's input in place of the rows."""
    # In fp16 the scaled gradients would be too small.
    if normed is not None and normed.states.dtype == rows.dtype != torch.float16:
        rows, ctx.norm = normed.states, normed[1:]
    else:
        ctx.norm = None
    ctx.save_for_backward(rows, *others)


def down_gradient(ctx: Any, d_low: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """`d_low.T @ rows`, from the first of what `keep` has saved."""
    if ctx.norm is None:
        return d_low.T @ kept
    scales, weight, offset = ctx.norm
    scaled = torch.mul(d_low, scales, out=torch.empty_like(d_low))
    return (scaled.T @ kept.view(len(scales), -1)).mul_(weight.float() + offset if offset else weight)
