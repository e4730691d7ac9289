"""Runs the last block's MLP on target positions only. Nothing reads its output at the others."""

import contextlib

import torch
from torch import nn

from llmft.activations.checkpointing import is_recomputed
from llmft.runtime.stand_ins import standing_in

# Products are fastest on whole tiles, and fp8's need multiples of 16.
_ROW_MULTIPLE = 128


class LastMlp:
    """Stands in for the MLP's `forward` during a pass. It stays one object, or each pass would be compiled anew."""

    def __init__(self, block: nn.Module, mlp: nn.Module):
        self.block, self.mlp = block, mlp

    def on_targets(self, positions: torch.Tensor, tokens: int) -> contextlib.AbstractContextManager[None]:
        # Backward would run the block again, when this is over.
        if is_recomputed(self.block):
            return contextlib.nullcontext()
        is_idle = positions.new_ones(tokens, dtype=torch.int8).index_fill_(0, positions, 0)
        return self.on_first(is_idle.argsort(stable=True), (len(positions) // _ROW_MULTIPLE + 1) * _ROW_MULTIPLE)

    def on_first(self, order: torch.Tensor, count: int) -> contextlib.AbstractContextManager[None]:
        """`order` has each of the row's positions once. The MLP sees the first ones, and gives the rest zeros."""
        self._order, self._rows = order, order[:count].clone()
        return standing_in(self.mlp, self)

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        flat, forward = states.flatten(0, 1), type(self.mlp).forward
        # A model may feed a long row in parts.
        if flat.shape[0] != self._order.shape[0]:
            return forward(self.mlp, states)
        outputs = forward(self.mlp, flat.index_select(0, self._rows).unsqueeze(0)).squeeze(0)
        return outputs.new_zeros(flat.shape).index_copy(0, self._rows, outputs).view(states.shape)
