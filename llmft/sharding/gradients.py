"""The norm of a gradient that is spread over ranks."""

from collections.abc import Sequence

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
    parts = [local_part(gradient) for gradient in gradients]
    if parts[0].is_cuda:
        squared = torch.nn.utils.get_total_norm(parts).double().square()
    else:
        # Row by row: the CPU kernel's running fp32 sum is off by 1e-3 on a large embedding, and uses one thread.
        rows = [torch.linalg.vector_norm(torch.atleast_1d(part), dim=-1).flatten() for part in parts]
        squared = torch.cat(rows).double().square().sum()
    if isinstance(first := gradients[0], DTensor) and first.device_mesh.size() > 1:
        squared = squared.to(first.device_mesh.device_type)
        # Over the shards alone: replicas would count twice.
        dist.all_reduce(squared, group=first.device_mesh.get_group(first.device_mesh.ndim - 1))
    return squared.sqrt().item()
