"""Which card the kernels' launches are tuned for."""

import torch


def is_on_hopper(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device)[0] == 9
