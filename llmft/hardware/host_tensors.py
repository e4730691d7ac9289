"""Tensors on the host that a GPU works with: pinned in memory, or mapped from files."""

import contextlib
import math
import mmap
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from llmft.config.units import shown
from llmft.runtime import RunError, explained
from llmft.runtime.scratch import scratch_folder

Zeros = Callable[[Sequence[int], torch.dtype], torch.Tensor]
_STAGE_BYTES = 2**26


class _Pages(mmap.mmap):
    pinned_address: int | None = None

    def __del__(self) -> None:
        # While Python shuts down, torch may be gone.
        with contextlib.suppress(Exception):
            if self.pinned_address is not None:
                torch.cuda.cudart().cudaHostUnregister(self.pinned_address)


def pinned_zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Pinned where CUDA is in use. torch's own pinned memory would be rounded up to a power of two."""
    size = math.prod(shape) * dtype.itemsize
    if not size or not torch.cuda.is_initialized():
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    # Written to first, by all threads: the driver would fault the pages in one by one, and hold up the GPU meanwhile.
    tensor = torch.frombuffer(pages, dtype=dtype).zero_().view(tuple(shape))
    if int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 0)) == 0:
        pages.pinned_address = tensor.data_ptr()
    else:
        warnings.warn("the host refuses to pin more memory, so copies from the GPU are slower.", stacklevel=1)
        # CUDA reports the failure once more, at the next kernel.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
    return tensor


def copied_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """To or from a GPU by way of pinned memory, where all threads fault the host's pages in. The driver takes one."""
    is_plain = source.is_contiguous() and target.is_contiguous() and source.dtype == target.dtype
    if source.is_cuda == target.is_cuda or not is_plain or source.nbytes < _STAGE_BYTES // 64:
        return target.copy_(source)
    stage = torch.empty(_STAGE_BYTES // source.itemsize, dtype=source.dtype, device="cpu", pin_memory=True)
    for own, given in zip(target.view(-1).split(len(stage)), source.view(-1).split(len(stage)), strict=True):
        own.copy_(stage[: len(given)].copy_(given))
    return target


def pinned(batch: Mapping[str, Any]) -> Any:
    """A large copy from other memory waits until the GPU is idle, even if it is told not to block."""
    on_host = {name: each for name, each in batch.items() if torch.is_tensor(each) and each.is_cpu}
    # torch cannot pin an expanded tensor.
    return {**batch, **{name: each.contiguous().pin_memory() for name, each in on_host.items()}}


def zeros_in_files(path: str) -> Zeros:
    """The files are this process's own, and go when it ends."""
    with explained(f"fsdp_config.offload_path: cannot write to {path}", "name a folder on a local disk", OSError):
        Path(path).mkdir(parents=True, exist_ok=True)
        return zeros_in_folder(scratch_folder(Path(path).resolve()))


def zeros_in_folder(folder: Path) -> Zeros:
    def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if not (count := math.prod(shape)):
            return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
        failure = f"fsdp_config.offload_path: cannot add {shown(count * dtype.itemsize)} to {folder.parent}"
        with (
            explained(failure, "make room there, or name another folder", OSError, RunError),
            tempfile.NamedTemporaryFile(dir=folder, delete=False) as file,
        ):
            # Now, since a write to a mapped page that a full disk has no room for kills the process.
            os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)
        return torch.from_file(file.name, shared=True, size=count, dtype=dtype, device="cpu").view(tuple(shape))

    return zeros
