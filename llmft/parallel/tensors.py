"""Lets the same code handle a sharded tensor and a plain one."""

from collections.abc import Sequence

import torch
import torch.distributed.tensor
from torch.distributed.tensor import DTensor, Replicate


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def zeros_beside(weight: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that live where `weight` does. With as many rows as it has, each rank gets the same rows of both."""
    if not isinstance(weight, DTensor):
        return torch.zeros(shape, dtype=dtype, device=weight.device)
    mesh = weight.device_mesh
    placements = weight.placements if tuple(shape[:1]) == weight.shape[:1] else [Replicate()] * mesh.ndim
    return torch.distributed.tensor.zeros(tuple(shape), dtype=dtype, device_mesh=mesh, placements=placements)


@torch.no_grad()
def are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether this rank's parts hold no NaN and no infinity."""
    parts = [part for part in map(local_part, tensors) if part.is_floating_point() and part.numel()]
    # Unlike isfinite, the extremes need no copy of a tensor, and a NaN spreads to them.
    verdicts = [torch.stack(part.aminmax()).isfinite().all() for part in parts]
    return all(verdicts)
