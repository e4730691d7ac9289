"""The copy in host memory from which a checkpoint is written while training goes on."""

import contextlib

import torch

from llmft.checkpoint.tree import Tensors


class Staging:
    """Keeps its buffers between saves: allocating pinned memory takes far longer than copying to it."""

    def __init__(self) -> None:
        self._buffers: Tensors = {}

    def bytes_missing(self, parts: Tensors) -> int:
        # torch rounds pinned memory up to a power of two.
        sizes = ((part.nbytes, part.is_cuda) for name, part in parts.items() if not self._holds(name, part))
        return sum(1 << (size - 1).bit_length() if is_pinned else size for size, is_pinned in sizes)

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
        # A host may limit pinned memory. A new thread starts on GPU 0, and would leave a context there.
        with contextlib.suppress(RuntimeError), torch.cuda.device(part.device):
            return torch.empty(part.shape, dtype=part.dtype, pin_memory=True)
    return torch.empty(part.shape, dtype=part.dtype)
