"""Starts a rank, and lets the ranks agree on small things without touching the GPU."""

import contextlib
import datetime
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from composer.devices import Device, DeviceCPU, DeviceGPU
from composer.utils import dist as composer_dist

from llmft.runtime import ConfigError, RunError, compat, signals

Value = TypeVar("Value")

# Ranks wait this long while rank 0 downloads or exports a model. A dead rank is noticed at once all the same.
_PATIENCE = datetime.timedelta(hours=12)


def start_rank(timeout: float) -> Device:
    """Pick this rank's device and join the job's process group."""
    patience = datetime.timedelta(seconds=timeout)
    ranks_here = composer_dist.get_local_world_size()
    with signals.keeping_handlers():
        compat.start_tritons_compiler()
    device: Device
    if torch.cuda.is_available():
        require_gpus(composer_dist.get_local_rank() + 1)
        # TF32 would make fp32 results depend on the card.
        device = DeviceGPU(allow_tf32=False)
    else:
        device = DeviceCPU()
    if ranks_here > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks_here))
    if composer_dist.get_world_size() == 1:
        # A lone rank has no use for NCCL, whose buffers take of its GPU.
        device.dist_backend = dist.get_backend() if dist.is_initialized() else "gloo"
    elif isinstance(device, DeviceGPU):
        if not dist.is_initialized():
            # gloo is for offloaded tensors. Without its device, NCCL's first barrier would guess one from the rank.
            dist.init_process_group("cpu:gloo,cuda:nccl", timeout=patience, device_id=torch_device(device))
        device.dist_backend = dist.get_backend()
    composer_dist.initialize_dist(device, timeout)
    if world_size() > 1:
        compat.set_job_timeout(patience)
        _host_group(dist.group.WORLD)
    return device


def require_gpus(ranks_here: int) -> None:
    """A node that has GPUs must have one for each of its ranks."""
    if 0 < (gpus := torch.cuda.device_count()) < ranks_here:
        raise ConfigError(
            f"-n: this node has {gpus} GPU(s) and each rank needs its own; "
            f"use -n {gpus}, or set CUDA_VISIBLE_DEVICES to nothing to train on the CPU."
        )


def torch_device(device: Device) -> torch.device:
    return device.tensor_to_device(torch.empty(0)).device


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def new_host_group() -> Any:
    """A gloo group of all ranks, whose messages wait for no GPU work. None for a lone rank."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE) if world_size() > 1 else None


def new_step_group(members: list[list[int]], backend: str | None = None) -> Any:
    """This rank's, of a group for each list, with the timeout of the job's own, and by default its backends."""
    return dist.new_subgroups_by_enumeration(members, compat.job_timeout(), backend)[0]


@functools.cache
def _host_group(world: object) -> Any:
    return new_host_group()


def gather(value: Value, group: Any = None) -> list[Value]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, group=group or _host_group(dist.group.WORLD))
    return values


def to_rank_zero(value: Value, group: Any = None) -> list[Value]:
    """Every rank's value on rank 0, and nothing on the others."""
    values = [value] * world_size() if rank() == 0 else []
    if world_size() > 1:
        dist.gather_object(value, values or None, dst=0, group=group or _host_group(dist.group.WORLD))
    return values


def deal(values: list[Value]) -> Value:
    """This rank's item of rank 0's list."""
    own: list[Any] = values[:1] or [None]
    if world_size() > 1:
        dist.scatter_object_list(own, values or None, src=0, group=_host_group(dist.group.WORLD))
    return own[0]


def largest(number: int, within_step: bool = False) -> int:
    """The largest of the ranks' numbers. Within a step, a rank waits for the others only up to `dist_timeout`."""
    return int(_reduced(torch.tensor(int(number)), dist.ReduceOp.MAX, within_step))


def totals(numbers: Sequence[float]) -> list[float]:
    """Each number's sum over the ranks, within a step."""
    return _reduced(torch.tensor(numbers, dtype=torch.float64), dist.ReduceOp.SUM, within_step=True).tolist()


def _reduced(numbers: torch.Tensor, operation: Any, within_step: bool) -> torch.Tensor:
    if world_size() == 1:
        return numbers
    patience = compat.job_timeout() if within_step else _PATIENCE
    work = dist.all_reduce(numbers, operation, group=_host_group(dist.group.WORLD), async_op=True)
    try:
        work.wait(patience)
    except RuntimeError:
        if work.is_completed():
            raise
        raise RunError(
            f"dist_timeout: rank {rank()} has waited {patience.total_seconds():.0f} s for another rank; look for one "
            "that is stuck, as on its data or in a callback, or raise dist_timeout."
        ) from None
    return numbers


def from_rank_zero(value: Value) -> Value:
    return gather(value if rank() == 0 else None)[0]  # type: ignore[return-value]


def first_reported(problem: str | None) -> str | None:
    """The lowest rank's problem, or None if no rank has one."""
    return next(filter(None, gather(problem)), None)


@contextlib.contextmanager
def together(group: Any = None) -> Iterator[None]:
    """Wait for all ranks at the end of the block, and raise the lowest rank's `ConfigError` or `RunError` on all.

    The block must hold no collective, since a rank may leave it early.
    """
    own = None
    try:
        yield
    except (ConfigError, RunError) as error:
        own = error
    errors = gather(own, group)
    if first := next(filter(None, errors), None):
        raise own if own and first is errors[rank()] else first
