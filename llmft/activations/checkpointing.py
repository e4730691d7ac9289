"""Activation checkpointing that can be switched on at any time, and leaves a block's class and names as they are."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from llmft.activations.offload import HostStore
from llmft.activations.second_pass import IdleProducts, Passes
from llmft.activations.tiles import in_tiles
from llmft.kernels.normed import forget_norms

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Savings:
    """Each number counts the first blocks, because backward reaches them when it has freed the others' activations."""

    recomputed: int = 0
    offloaded: int = 0
    """Of the recomputed: their inputs wait on the host."""
    is_tiled: bool = False
    keeping_attention: int = 0
    """Of the recomputed: they keep attention's output, which for a long example is most of their work."""

    @property
    def depth(self) -> tuple[int, ...]:
        """It grows as more is saved."""
        return self.recomputed, self.offloaded, self.is_tiled, -self.keeping_attention

    def described(self, block_count: int) -> str:
        words = {
            f"{self.recomputed} of {block_count} blocks recomputed": self.recomputed,
            f"{self.keeping_attention} of them without their attention": self.keeping_attention,
            f"{self.offloaded} inputs on the host": self.offloaded,
            "MLPs in tiles": self.is_tiled,
        }
        return ", ".join(filter(words.get, words))


@dataclass(frozen=True)
class Shortcuts:
    """What the start-up checks have found that a block allows."""

    tiled_parts: tuple[nn.Module, ...] = ()
    idle: IdleProducts = field(default_factory=IdleProducts)


class _BlockForward:
    def __init__(self, block: nn.Module, number: int, store: HostStore):
        self.block, self.number, self.store = block, number, store
        self.forward: Forward = block.forward
        self._uncompiled, self._trains = self.forward, any(weight.requires_grad for weight in block.parameters())
        self.savings, self.shortcuts = Savings(), Shortcuts()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(next(self.block.parameters(), None), DTensor):
            # The model has called `forward` itself, past the hooks that gather the weights.
            return self.block(*args, **kwargs)
        savings, forward, idle = self.savings, self.forward, self.shortcuts.idle
        if savings.is_tiled and self.shortcuts.tiled_parts and not _is_one_token(*args, *kwargs.values()):
            forward, idle = self._in_tiles, IdleProducts()
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self._trains and args and _is_constant_input(args[0]):
            # After a frozen embedding, the first block would else need a compiled graph of its own.
            args = (args[0].detach().requires_grad_(), *args[1:])
        if self.number >= savings.recomputed:
            return forward(*args, **kwargs)
        keeps = self.number < savings.keeping_attention
        with self.store.taking_inputs() if self.number < savings.offloaded else contextlib.nullcontext():
            return recomputed(forward, Passes(keeps, idle) if keeps or idle.numbers else None, *args, **kwargs)

    def _in_tiles(self, *args: Any, **kwargs: Any) -> Any:
        with in_tiles(self.shortcuts.tiled_parts):
            return self._uncompiled(*args, **kwargs)


def recomputed(forward: Forward, passes: Passes | None, /, *args: Any, **kwargs: Any) -> Any:
    # Only what a checkpoint gets by position is saved through autograd, and so can be offloaded.
    if is_named := not args and "hidden_states" in kwargs:
        args = (kwargs.pop("hidden_states"),)
    forget_norms(args)
    # Later blocks may add to a mapping that all share, and this one would be compiled again for that.
    again = {name: copy.copy(value) if isinstance(value, Mapping) else value for name, value in kwargs.items()}
    first = [kwargs]

    def run(*inputs: Any) -> Any:
        own = first.pop() if first else again
        return forward(hidden_states=inputs[0], **own) if is_named else forward(*inputs, **own)

    contexts: Any = {} if passes is None else {"context_fn": passes.contexts}
    return checkpoint(run, *args, use_reentrant=False, **contexts)


def allow_recomputing(blocks: Sequence[nn.Module]) -> None:
    store = HostStore()
    for number, block in enumerate(blocks):
        block.forward = _BlockForward(block, number, store)


def allow_shortcuts(shortcuts: Mapping[nn.Module, Shortcuts]) -> None:
    for block, own in shortcuts.items():
        if isinstance(block.forward, _BlockForward):
            block.forward.shortcuts = own


def save_memory(blocks: Sequence[nn.Module], savings: Savings) -> None:
    for block in blocks:
        block.forward.savings = savings  # type: ignore[attr-defined]


def reserve_host_memory(blocks: Sequence[nn.Module], count: int, size: int) -> None:
    """For so many inputs, of so many bytes each."""
    for block in blocks[:1]:
        block.forward.store.reserve(count, size)  # type: ignore[attr-defined]


def is_recomputed(block: nn.Module) -> bool:
    """By us, or by transformers' own gradient checkpointing."""
    is_ours = isinstance(block.forward, _BlockForward) and block.forward.number < block.forward.savings.recomputed
    return is_ours or any(getattr(part, "gradient_checkpointing", False) for part in block.modules())


def forward_owner(block: nn.Module) -> Any:
    """The object whose `forward` attribute is the block's own computation, without the checkpointing."""
    return block.forward if isinstance(block.forward, _BlockForward) else block


def _is_one_token(states: Any, *others: Any) -> bool:
    """As in decoding."""
    return torch.is_tensor(states) and states.shape[-2] == 1


def _is_constant_input(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and not value.requires_grad
