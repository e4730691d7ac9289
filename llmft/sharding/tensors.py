"""Lets the same code handle a sharded tensor and a plain one."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed.tensor
from torch.distributed.tensor import DTensor, Replicate

from llmft.hardware.host_tensors import pinned_zeros, zeros_in_folder
from llmft.runtime import compat


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must call this. An offloaded tensor is gathered on the device."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh.size() == 1:
        return local_part(tensor)
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]


def zeros_beside(weight: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that live where `weight` does. With as many rows as it has, each rank gets the same rows of both."""
    if not isinstance(weight, DTensor):
        return torch.zeros(shape, dtype=dtype, device=weight.device)
    mesh = weight.device_mesh
    placements = weight.placements if tuple(shape[:1]) == weight.shape[:1] else [Replicate()] * mesh.ndim
    local = weight.to_local()
    file = local.untyped_storage().filename
    if file is None and local.device.type == mesh.device_type:
        return torch.distributed.tensor.zeros(tuple(shape), dtype=dtype, device_mesh=mesh, placements=placements)
    rows = [len(local)] if placements is weight.placements else shape[:1]
    part = torch.empty([*rows, *shape[1:]], dtype=dtype, device="meta")
    strides = torch.empty(tuple(shape), device="meta").stride()
    layout = DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides)
    zeros = pinned_zeros if file is None else zeros_in_folder(Path(file).parent)
    return compat.with_local_part(layout, zeros(part.shape, dtype))


@torch.no_grad()
def are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether this rank's parts hold no NaN and no infinity."""
    parts = [part for part in map(local_part, tensors) if part.is_floating_point() and part.numel()]
    # Unlike isfinite, the extremes need no copy of a tensor, and a NaN spreads to them.
    verdicts = [torch.stack(part.aminmax()).isfinite().all() for part in parts]
    return all(verdicts)
