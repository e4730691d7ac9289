"""Runs an optimizer's step on the device for weights and state that live on the host, a few rows at a time."""

import copy
import math
import types
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from composer.optim import DecoupledAdamW, DecoupledSGDW

from llmft.optim.adamw_8bit import AdamW8bit
from llmft.optim.lion import DecoupledLionW
from llmft.runtime import ConfigError, listed, say
from llmft.sharding.tensors import local_part, zeros_beside

# A row's update must depend on no other row. A subclass's may.
_ROW_BY_ROW = (
    AdamW8bit,
    DecoupledAdamW,
    DecoupledLionW,
    DecoupledSGDW,
    *(getattr(torch.optim, name) for name in ("Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")),
)
VALUES_A_PIECE = 2**24
# One piece arrives while one is updated and one leaves.
PIECES_AT_ONCE = 3

_Copies = list[tuple[torch.Tensor, torch.Tensor]]


def require_row_by_row(optimizer: torch.optim.Optimizer) -> None:
    if type(optimizer) not in _ROW_BY_ROW:
        raise ConfigError(
            f"fsdp_config.offload: nvme updates a few rows at a time, and {type(optimizer).__name__} is not known to "
            f"allow that; use offload=cpu, or {listed(kind.__name__ for kind in _ROW_BY_ROW)}."
        )


def step_on_device(optimizer: torch.optim.Optimizer, device: torch.device, required: bool = False) -> None:
    """The optimizer keeps its class and its state's layout, so checkpoints do not show the difference."""
    if required:
        require_row_by_row(optimizer)
    if type(optimizer) not in _ROW_BY_ROW:
        name = type(optimizer).__name__
        say(f"{name} is not known to update each row on its own, so its steps run on the host, which is slower.")
        return
    streamer = _Streamer(optimizer, device)

    def step(self: torch.optim.Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        streamer.update()
        return loss

    optimizer.step = types.MethodType(optimizer.profile_hook_step(step), optimizer)  # type: ignore[method-assign]


class _Streamer:
    def __init__(self, optimizer: torch.optim.Optimizer, device: torch.device):
        self._optimizer, self._device = optimizer, device
        self._on_device = copy.copy(optimizer)
        self._runtime: Any = torch.get_device_module(device)
        self._streams = deque(self._runtime.Stream() for _ in range(PIECES_AT_ONCE))
        self._under_way: deque[tuple[Any, _Copies]] = deque()

    @torch.no_grad()
    def update(self) -> None:
        self._runtime.synchronize()
        counters = []
        for group in self._optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    counters.append((weight, self._update_weight(weight, group)))
        while self._under_way:
            self._finish_oldest()
        # Only now, since other streams were reading the old ones.
        for weight, values in counters:
            self._optimizer.state[weight].update(values)

    def _update_weight(self, weight: torch.Tensor, group: dict[str, Any]) -> dict[str, Any]:
        """Returns the new state that has no rows, such as the step's number."""
        before = dict(self._optimizer.state[weight])
        count = max(1, VALUES_A_PIECE // math.prod(weight.shape[1:]))
        # A rank without rows still needs the state's tensors, for its checkpoints.
        for start in range(0, max(1, len(local_part(weight))), count):
            if len(self._under_way) == PIECES_AT_ONCE:
                self._finish_oldest()
            self._streams.rotate()
            with self._runtime.stream(self._streams[0]):
                after = self._update_rows(weight, slice(start, start + count), group, before)
        return {key: value for key, value in after.items() if not _has_rows(value)}

    def _update_rows(
        self, weight: torch.Tensor, rows: slice, group: dict[str, Any], before: dict[str, Any]
    ) -> dict[str, Any]:
        assert weight.grad is not None
        # Composer's optimizers pass over a weight that needs no gradient.
        piece = self._send(local_part(weight)[rows]).requires_grad_()
        piece.grad = self._send(local_part(weight.grad)[rows])
        state = {
            key: self._send(local_part(value)[rows]) if _has_rows(value) else self._own_copy(value, group)
            for key, value in before.items()
        }
        self._on_device.param_groups = [group | {"params": [piece]}]
        self._on_device.state = defaultdict(dict, {piece: state})
        self._on_device.step()
        state = self._on_device.state.pop(piece)

        results, kept = [(local_part(weight)[rows], piece)], self._optimizer.state[weight]
        for key, value in state.items():
            if _has_rows(value):
                if kept.get(key) is None:
                    kept[key] = zeros_beside(weight, (len(weight), *value.shape[1:]), value.dtype)
                results.append((local_part(kept[key])[rows], value))
        self._receive(results)
        return state

    def _send(self, rows: torch.Tensor) -> torch.Tensor:
        """A file's rows go through a pinned buffer, which torch uses again once the copy is over."""
        staged = rows.pin_memory() if self._device.type == "cuda" else rows
        return staged.detach().to(self._device, non_blocking=True, copy=True)

    def _own_copy(self, value: Any, group: dict[str, Any]) -> Any:
        if not torch.is_tensor(value):
            return value
        needs_device = group.get("fused") or group.get("capturable")
        return local_part(value).to(self._device if needs_device else value.device, copy=True)

    def _receive(self, results: _Copies) -> None:
        staged = []
        for home, result in results:
            if result.is_cuda and not home.is_pinned():
                staged.append((home, result.to("cpu", non_blocking=True)))
            else:
                home.copy_(result, non_blocking=True)
        self._under_way.append((self._streams[0].record_event(), staged))

    def _finish_oldest(self) -> None:
        event, staged = self._under_way.popleft()
        if event is not None:
            event.synchronize()
        for home, result in staged:
            home.copy_(result)


def _has_rows(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim > 0
