"""Narrows a weight for an export without losing the changes that are smaller than a step of the narrow type."""

import hashlib

import numpy as np
import torch

from llmft.hardware.host_tensors import copied_into

# The random bits repeat after so many values. It is a prime, so no two of a row or a column have the same.
_PERIOD = 1_048_573
_PERIODS_AT_ONCE_ON_A_GPU = 16


def rounded_without_bias(weight: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """On the host. Each value goes to one of its two neighbours, the likelier the nearer, and stays if it is one.

    The choice depends on `name` and the position alone, so every device gives the same bits.
    """
    if dtype.itemsize != 2 or weight.dtype == dtype or not weight.numel():
        return rounded_to_nearest(weight, dtype)
    # Unlike its distributions, NumPy promises a bit generator's own stream in every release.
    random = np.random.PCG64(int.from_bytes(hashlib.sha256(name.encode()).digest()))
    count = min(weight.numel(), _PERIOD)
    bits = torch.from_numpy(random.random_raw(-(-count // 4)).view(np.int16)[:count]).to(weight.device)
    periods = min(_PERIODS_AT_ONCE_ON_A_GPU, -(-weight.numel() // count)) if weight.is_cuda else 1
    chances = bits.float().add_(2**15).mul_(2**-16).repeat(periods)
    result, values = torch.empty(weight.shape, dtype=dtype), weight.reshape(-1)
    for part, target in zip(values.split(len(chances)), result.view(-1).split(len(chances)), strict=True):
        nearest = part.to(dtype)
        error = part.float().abs() - (size_of_nearest := nearest.float().abs())
        other = (nearest.view(torch.int16) + error.sign().nan_to_num_().to(torch.int16)).view(dtype)
        step = other.float().abs_().sub_(size_of_nearest).abs_()
        # An overflow stays one, to be reported.
        copied_into(target, torch.where(step.mul_(chances[: len(part)]) < error.abs_(), other, nearest))
    return result


def rounded_to_nearest(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """On the host."""
    weight = weight.detach().to(dtype)
    return copied_into(torch.empty(weight.shape, dtype=dtype), weight) if weight.is_cuda else weight
