"""Has the inputs of recomputed blocks wait in pinned host memory. Each copy runs while a block computes."""

import weakref
from typing import Any

import torch

from llmft.hardware.host_tensors import pinned_zeros


class HostStore:
    """One for a model's blocks. It keeps its buffers from one pass to the next."""

    def __init__(self) -> None:
        self._free: list[torch.Tensor] = []
        self._latest: Any = lambda: None
        self._stream: Any = None

    def taking_inputs(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._park, self._fetch)

    def reserve(self, count: int, size: int) -> None:
        """Between passes."""
        if self._stream is not None:
            self._stream.synchronize()
        self._free.clear()
        self._free += (pinned_zeros([size], torch.uint8) for _ in range(count))

    def _park(self, tensor: torch.Tensor) -> Any:
        # A mask, which all blocks share, stays. So does the empty tensor that a checkpoint saves of its own.
        if not tensor.requires_grad or not tensor.numel():
            return tensor
        if tensor.is_cuda and self._stream is None:
            self._stream = torch.cuda.Stream(tensor.device)
        if (previous := self._latest()) is not None:
            previous.leave_device()
        parked = _Parked(tensor.detach(), buffer := self._buffer(tensor.nbytes), self._stream, self._latest)
        weakref.finalize(parked, self._free.append, buffer)
        self._latest = weakref.ref(parked)
        return parked

    def _fetch(self, parked: Any) -> torch.Tensor:
        if torch.is_tensor(parked):
            return parked
        tensor = parked.on_device()
        if (previous := parked.previous()) is not None:
            previous.start_back()
        return tensor

    def _buffer(self, size: int) -> torch.Tensor:
        for number, buffer in enumerate(self._free):
            if len(buffer) >= size:
                return self._free.pop(number)
        if self._free and self._stream is not None:
            self._stream.synchronize()
        # The new one takes a small one's place.
        del self._free[:1]
        return pinned_zeros([size], torch.uint8)


class _Parked:
    """The device's tensor is let go only once the main stream, which may reuse it, has waited for its copy."""

    def __init__(self, tensor: torch.Tensor, buffer: torch.Tensor, stream: Any, previous: Any):
        self.previous, self._stream, self._device = previous, stream, tensor.device
        self._tensor: torch.Tensor | None = tensor
        self._host = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._copy(self._host, tensor)

    def __del__(self) -> None:
        self.leave_device()

    def leave_device(self) -> None:
        self._await_copy()
        self._tensor = None

    def start_back(self) -> None:
        if self._tensor is None:
            self._tensor = torch.empty_like(self._host, device=self._device)
            self._copy(self._tensor, self._host)

    def on_device(self) -> Any:
        self.start_back()
        self._await_copy()
        return self._tensor

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self._stream is None:
            target.copy_(source)
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        self._copied = self._stream.record_event()

    def _await_copy(self) -> None:
        if (copied := vars(self).pop("_copied", None)) is not None:
            torch.cuda.current_stream(self._device).wait_event(copied)
