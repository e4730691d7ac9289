"""The norm of a gradient that is spread over ranks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from llmft.parallel.tensors import local_part


@torch.no_grad()
def gradient_norm(gradients: Sequence[torch.Tensor]) -> float:
    """The L2 norm of all gradients together, the same on every rank."""
    parts = [local_part(gradient) for gradient in gradients]
    if parts[0].is_cuda:
        squared = torch.nn.utils.get_total_norm(parts).double().square()
    else:
        # The CPU kernel's running fp32 sum is off by 1e-3 on a large embedding.
        squared = torch.stack([torch.linalg.vector_norm(part, dtype=torch.float64) for part in parts]).square().sum()
    if isinstance(first := gradients[0], DTensor):
        # Over the shards alone: replicas would count twice.
        dist.all_reduce(squared, group=first.device_mesh.get_group(first.device_mesh.ndim - 1))
    return squared.sqrt().item()
