"""Narrows a weight for an export without losing the changes that are smaller than a step of the narrow type."""

import hashlib

import numpy as np
import torch

# A multiple of 4, so that a value's random bits depend on its position alone.
_VALUES_AT_ONCE = 2**20


def rounded_without_bias(weight: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """On the host. Each value goes to one of its two neighbours, the likelier the nearer, and stays if it is one.

    The choice depends on `name` and the position alone, so every device gives the same bits.
    """
    if dtype.itemsize != 2 or weight.dtype == dtype:
        return weight.to(dtype).cpu()
    # Unlike its distributions, NumPy promises a bit generator's own stream in every release.
    random = np.random.PCG64(int.from_bytes(hashlib.sha256(name.encode()).digest()))
    result, values = torch.empty(weight.shape, dtype=dtype), weight.reshape(-1)
    size = _VALUES_AT_ONCE * (8 if weight.is_cuda else 1)
    for part, target in zip(values.split(size), result.view(-1).split(size), strict=True):
        bits = random.random_raw(-(-len(part) // 4)).view(np.int16)[: len(part)]
        chance = torch.from_numpy(bits).to(part.device).float().add_(2**15).mul_(2**-16)
        nearest = part.to(dtype)
        error = part.float().abs() - (size_of_nearest := nearest.float().abs())
        other = (nearest.view(torch.int16) + error.sign().nan_to_num_().to(torch.int16)).view(dtype)
        step = other.float().abs_().sub_(size_of_nearest).abs_()
        # An overflow stays one, to be reported.
        target.copy_(torch.where(chance.mul_(step) < error.abs_(), other, nearest))
    return result
