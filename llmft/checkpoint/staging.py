"""The copy in host memory from which a checkpoint is written while training goes on."""

import torch

from llmft.checkpoint.tree import Tensors
from llmft.hardware.host_tensors import pinned_zeros


class Staging:
    """Keeps its buffers between saves: allocating pinned memory takes far longer than copying to it."""

    def __init__(self) -> None:
        self._buffers: Tensors = {}

    def bytes_missing(self, parts: Tensors) -> int:
        return sum(part.nbytes for name, part in parts.items() if not self._holds(name, part))

    def allocate(self, parts: Tensors) -> None:
        for name, part in parts.items():
            if not self._holds(name, part):
                self._buffers[name] = _buffer_for(part)

    def copy(self, parts: Tensors) -> Tensors:
        self.allocate(parts)
        copies = {name: self._buffers[name].copy_(part, non_blocking=True) for name, part in parts.items()}
        if any(part.is_cuda for part in parts.values()):
            torch.cuda.synchronize()
        return copies

    def _holds(self, name: str, part: torch.Tensor) -> bool:
        buffer = self._buffers.get(name)
        return buffer is not None and (buffer.shape, buffer.dtype) == (part.shape, part.dtype)


def _buffer_for(part: torch.Tensor) -> torch.Tensor:
    if part.is_cuda:
        # A new thread starts on GPU 0, and would leave a context there.
        with torch.cuda.device(part.device):
            return pinned_zeros(part.shape, part.dtype)
    return torch.empty(part.shape, dtype=part.dtype)
