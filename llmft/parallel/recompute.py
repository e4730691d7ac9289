"""Activation checkpointing that leaves a block's class and the names of its weights as they are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass(eq=False)
class _Recomputed:
    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self.forward, *args, use_reentrant=False, **kwargs)


def recompute_in_backward(block: nn.Module) -> None:
    block.forward = _Recomputed(block.forward)


def forward_owner(block: nn.Module) -> Any:
    """The object whose `forward` attribute is the block's own computation, without the checkpointing."""
    return block.forward if isinstance(block.forward, _Recomputed) else block
