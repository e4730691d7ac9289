"""How much of its device's memory a rank may use, and how to tell that it has run out."""

import contextlib
import re
import resource
import sys

import torch
from composer.utils import dist

from llmft.config.units import GIB, parse_size, shown
from llmft.hardware.host_memory import available_host_memory
from llmft.runtime import ConfigError, compat

_CUDA_CONTEXT = _NCCL_BUFFERS = 3 * GIB // 4
_LOADED_LATER = GIB // 4
_OUT_OF_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|DefaultCPUAllocator: can't allocate")
_OUTSIDE_THE_ALLOCATOR = re.compile(
    r"(CUDA (driver )?error|Cuda failure|nccl).*(out of memory|failed to CUDA calloc)", re.I | re.S
)


def outside_the_allocator(world_size: int) -> int:
    """What CUDA and NCCL take of a GPU. It is an allowance: a measurement would count other processes too."""
    return _CUDA_CONTEXT + (_NCCL_BUFFERS if world_size > 1 else 0)


def prepare_allocator(device: torch.device, max_device_memory: str | None) -> None:
    if device.type != "cuda":
        return
    compat.use_expandable_segments()
    if max_device_memory is None:
        return
    outside = outside_the_allocator(dist.get_world_size())
    if (allowed := (parse_size(max_device_memory) or 0) - outside) <= 0:
        raise ConfigError(f"max_device_memory: CUDA itself takes about {shown(outside)}; allow more.")
    torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / torch.cuda.mem_get_info(device)[1]), device)


def tensor_limit(device: torch.device) -> int:
    """The bytes that this rank's tensors may take on a GPU, those that it holds already included."""
    free, total = torch.cuda.mem_get_info(device)
    capped = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(capped, free + torch.cuda.memory_reserved(device) - _LOADED_LATER)


def peak_bytes() -> int:
    """The most that this rank has held so far: of tensors on a GPU, or else of the host's memory."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_memory_a_rank() -> int:
    return available_host_memory() // dist.get_local_world_size()


def is_out_of_driver_memory(error: BaseException | None) -> bool:
    """CUDA or NCCL itself has run out. That may leave a collective half done, so that no rank can join it again."""
    is_the_allocators = isinstance(error, torch.OutOfMemoryError)
    return isinstance(error, RuntimeError) and not is_the_allocators and bool(_OUTSIDE_THE_ALLOCATOR.search(str(error)))


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether a pass may go on after it, with less. The compiler and cuBLAS report it as errors of their own."""
    if dist.get_world_size() > 1 and is_out_of_driver_memory(error):
        return False
    with contextlib.suppress(AttributeError):
        error = error.inner_exception  # type: ignore[union-attr]
    if not isinstance(error, RuntimeError):
        return False
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
