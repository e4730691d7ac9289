"""Keeps a sharded model's weights and gradients on the host, and copies them while the device computes.

FSDP's own offload fetches nothing ahead on one rank, and adds up each microbatch's gradients on the host while the
device waits. Here the next unit's weights are always on their way, and gradients are added on the device.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from llmft.hardware.host_tensors import Zeros, pinned_zeros
from llmft.runtime import compat

ReduceHook = Callable[[torch.Tensor], None]


class Offload:
    """Add the blocks in the order in which they run, and the root last."""

    def __init__(self, device: torch.device, zeros: Zeros):
        self._device, self._zeros = device, zeros
        self._runtime: Any = torch.get_device_module(device)
        self._copy_stream = self._runtime.Stream()
        self._shards: list[list[torch.Tensor]] = []
        self._last_unit = -1
        self._current: dict[int, torch.Tensor] = {}
        self._ahead: _Fetch | None = None
        self._leaving: tuple[Any, torch.Tensor] | None = None

    def add(self, unit: FSDPModule) -> ReduceHook:
        """Move the unit's shards to the host. FSDP must call the result with the unit's reduced gradients."""
        number, shards = len(self._shards), list[torch.Tensor]()
        self._shards.append(shards)

        def place(shard: torch.Tensor) -> tuple[torch.Tensor, Callable[[], torch.Tensor]]:
            shards.append(self._zeros(shard.shape, shard.dtype).copy_(shard))
            return shards[-1], functools.partial(self._on_device, number, len(shards) - 1)

        weights = compat.move_shards_to_host(unit, place)
        trained = {weight: len(shard) for weight, shard in zip(weights, shards, strict=True) if weight.requires_grad}
        return _Gradients(list(trained), sum(trained.values()), self._hold_until_copied)

    def _on_device(self, unit: int, index: int) -> torch.Tensor:
        """FSDP asks for a unit's shards in their order."""
        if index == 0:
            if unit == len(self._shards) - 1:
                self._hold_until_copied(None)
            ahead, self._ahead = self._ahead, None
            if ahead is not None:
                # Even if it is not the one: its memory must not be used again while the copy runs.
                ahead.await_copy(self._runtime.current_stream())
            if ahead is None or ahead.unit != unit:
                ahead = self._fetch(unit)
                ahead.await_copy(self._runtime.current_stream())
            self._current = dict(enumerate(ahead.shards))
            if (following := self._following(unit)) is not None:
                self._ahead = self._fetch(following)
        return self._current.pop(index)

    def _following(self, unit: int) -> int | None:
        """Never one of the next pass: an update may come between the two."""
        root = len(self._shards) - 1
        before, self._last_unit = self._last_unit, -1 if unit == root else unit
        following = 0 if unit == root else unit + 1 if unit > before else unit - 1
        return following if 0 <= following < root else None

    def _fetch(self, unit: int) -> "_Fetch":
        # Allocated on the stream that will read them, so that the host cannot run ahead and fetch every unit.
        stream = self._runtime.current_stream()
        copies = [torch.empty_like(shard, device=self._device) for shard in self._shards[unit]]
        self._copy_stream.wait_stream(stream)
        with self._runtime.stream(self._copy_stream):
            for copy, shard in zip(copies, self._shards[unit], strict=True):
                copy.copy_(shard, non_blocking=True)
        return _Fetch(unit, copies, stream, self._copy_stream.record_event())

    def _hold_until_copied(self, gradients: torch.Tensor | None) -> None:
        """At most one unit's gradients are on their way to the host when the next ones set out."""
        if self._leaving is not None:
            self._leaving[0].synchronize()
        self._leaving = None
        if gradients is not None and gradients.is_cuda:
            self._leaving = torch.cuda.current_stream().record_event(), gradients


class _Fetch:
    def __init__(self, unit: int, shards: list[torch.Tensor], owner: Any, copied: Any):
        self.unit, self.shards = unit, shards
        self._owner, self._copied = owner, copied

    def await_copy(self, reader: Any) -> None:
        self._owner.wait_event(self._copied)
        if reader != self._owner:
            reader.wait_event(self._copied)
            for shard in self.shards:
                if shard.is_cuda:
                    shard.record_stream(reader)


class _Gradients:
    """Takes the flat tensor of a unit's reduced gradients, and leaves their running sum on the host in its place."""

    def __init__(self, weights: list[torch.Tensor], size: int, hold: Callable[[torch.Tensor | None], None]):
        self._weights, self._hold = weights, hold
        self._sum = pinned_zeros([size], torch.float32)
        self._holds_the_gradients = False

    def __call__(self, reduced: torch.Tensor) -> None:
        is_first = all(weight.grad is None for weight in self._weights)
        self._holds_the_gradients = len(reduced) == len(self._sum) and (is_first or self._holds_the_gradients)
        if not self._holds_the_gradients:
            # Some weight had no part in the loss, so the layout is not known. FSDP's slow way is right for any.
            self._hold(None)
            if reduced.is_cuda:
                torch.cuda.synchronize()
            return
        on_device = reduced.detach()
        if not is_first:
            on_device += self._sum.to(reduced.device, non_blocking=True)
        self._sum.copy_(on_device, non_blocking=True)
        self._hold(on_device)
        if not compat.BACKWARD_AWAITS_REDUCE_HOOKS:
            self._hold(None)
        # FSDP goes on to make each weight's gradient a view of this.
        reduced.data = self._sum
        for weight in self._weights:
            weight.grad = None
