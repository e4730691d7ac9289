"""Activation checkpointing that can be switched on at any time, and leaves a block's class and names as they are."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint


@dataclass(eq=False)
class _BlockForward:
    block: nn.Module
    forward: Callable[..., Any]
    trains: bool
    offloads_input: bool
    recomputes: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(next(self.block.parameters(), None), DTensor):
            # The model has called `forward` itself, past the hooks that gather the weights.
            return self.block(*args, **kwargs)
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        if self.trains and args and _is_constant_input(args[0]):
            # After a frozen embedding, the first block would else need a compiled graph of its own.
            args = (args[0].detach().requires_grad_(), *args[1:])
        if not self.recomputes:
            return self.forward(*args, **kwargs)
        # Only what a checkpoint gets by position is saved through autograd, and so can be offloaded.
        named = [] if args or "hidden_states" not in kwargs else [kwargs.pop("hidden_states")]
        # Later blocks may add to a mapping that all share, and this one would be compiled again for that.
        again = {name: copy.copy(value) if isinstance(value, Mapping) else value for name, value in kwargs.items()}
        turns = [kwargs]

        def run(*inputs: Any) -> Any:
            own = turns.pop() if turns else again
            return self.forward(hidden_states=inputs[0], **own) if named else self.forward(*inputs, **own)

        with _saved_on_the_host() if self.offloads_input else contextlib.nullcontext():
            return checkpoint(run, *args, *named, use_reentrant=False)


def allow_recomputing(block: nn.Module, offloads_input: bool) -> None:
    trains = any(weight.requires_grad for weight in block.parameters())
    block.forward = _BlockForward(block, block.forward, trains, offloads_input)


def recompute_first(blocks: Sequence[nn.Module], count: int) -> None:
    """The first ones, because backward reaches them when it has freed the others' activations."""
    for index, block in enumerate(blocks):
        block.forward.recomputes = index < count  # type: ignore[attr-defined]


def is_recomputed(block: nn.Module) -> bool:
    """By us, or by transformers' own gradient checkpointing."""
    is_ours = isinstance(block.forward, _BlockForward) and block.forward.recomputes
    return is_ours or any(getattr(part, "gradient_checkpointing", False) for part in block.modules())


def forward_owner(block: nn.Module) -> Any:
    """The object whose `forward` attribute is the block's own computation, without the checkpointing."""
    return block.forward if isinstance(block.forward, _BlockForward) else block


def _is_constant_input(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and not value.requires_grad


def _saved_on_the_host() -> contextlib.AbstractContextManager[Any]:
    # Not torch's save_on_cpu, which waits for each copy, and would copy a mask that all blocks share once for each.
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.device, tensor.to("cpu", non_blocking=True) if tensor.requires_grad else tensor),
        lambda saved: saved[1].to(saved[0], non_blocking=True),
    )
