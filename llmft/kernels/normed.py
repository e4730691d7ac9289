"""Spares an adapter keeping a norm's output for backward, since the norm keeps its input anyway."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from llmft.runtime import compat

# Each output has its `Normed`, and its count of edits at the time.
_OUTPUTS = WeakTensorKeyDictionary()


class Normed(NamedTuple):
    """Stands for `states * scales * (weight + offset)`, or without scales for the states alone."""

    states: torch.Tensor
    scales: Any = None
    """As a column."""
    weight: Any = None
    offset: float = 0

    def stand_for(self, output: torch.Tensor) -> None:
        if torch.is_grad_enabled():
            _OUTPUTS[output] = self, compat.count_edits([output])

    def summed_with(self, factors: torch.Tensor) -> torch.Tensor:
        """`factors.T @ rows`, for the rows that it stands for."""
        if self.scales is None:
            return factors.T @ self.states
        scaled = torch.mul(factors, self.scales, out=torch.empty_like(factors))
        weight = self.weight.float() + self.offset if self.offset else self.weight
        return (scaled.T @ self.states.view(len(factors), -1)).mul_(weight)


def as_normed(rows: torch.Tensor) -> Normed | None:
    normed, edits = (None, 0) if torch.compiler.is_compiling() else _OUTPUTS.get(rows, (None, 0))
    return normed if normed is not None and edits == compat.count_edits([rows]) else None


def forget_norms(inputs: Iterable[Any]) -> None:
    """For a checkpoint, whose second pass may get copies of its inputs, and must keep what the first has."""
    for tensor in filter(torch.is_tensor, inputs):
        _OUTPUTS.pop(tensor, None)


def keep(ctx: Any, normed: Normed | None, rows: torch.Tensor, *others: Any) -> None:
    """Saves them for backward, with `normed` in place of the rows."""
    # In fp16 the scaled factors would be too small.
    stands_in = normed is not None and normed.states.dtype == rows.dtype != torch.float16
    *tensors, ctx.offset = normed if normed and stands_in else Normed(rows)
    ctx.save_for_backward(*tensors, *others)


def kept(ctx: Any) -> tuple[Any, ...]:
    states, scales, weight, *others = ctx.saved_tensors
    return Normed(states, scales, weight, ctx.offset), *others
