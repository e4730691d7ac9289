"""The norm of a gradient that is spread over ranks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from llmft.sharding.tensors import local_part


def gradients_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    if not (gradients := [weight.grad for weight in weights if weight.grad is not None]):
        raise RuntimeError(
            "None of the optimizer's weights has a gradient; build the optimizer after sharding the model."
        )
    return gradients


@torch.no_grad()
def gradient_norm(gradients: Sequence[torch.Tensor]) -> float:
    """The L2 norm of all gradients together, the same on every rank."""
    by_layout = defaultdict(list)
    for gradient in gradients:
        layout = (gradient.device_mesh, gradient.placements) if isinstance(gradient, DTensor) else (None, ())
        by_layout[layout].append(local_part(gradient))
    return math.sqrt(sum(_squared_norm(parts, *layout).item() for layout, parts in by_layout.items()))


def _squared_norm(parts: list[torch.Tensor], mesh: Any, placements: Sequence[Any]) -> torch.Tensor:
    if parts[0].is_cuda:
        squared = torch.nn.utils.get_total_norm(parts).double().square()
    else:
        # Row by row: the CPU kernel's running fp32 sum is off by 1e-3 on a large embedding, and uses one thread.
        rows = [torch.linalg.vector_norm(torch.atleast_1d(part), dim=-1).flatten() for part in parts]
        squared = torch.cat(rows).double().square().sum()
    for axis, placement in enumerate(placements):
        # Replicas would count twice.
        if not placement.is_replicate() and mesh.size(axis) > 1:
            dist.all_reduce(squared := squared.to(mesh.device_type), group=mesh.get_group(axis))
    return squared
