"""How fast each generation of GPU trains."""

import torch

# What one multiprocessor gets done in training, by compute capability. Other cards are taken to be slow.
_FLOPS_A_MULTIPROCESSOR = {(8, 0): 1.6e12, (9, 0): 3.4e12, (10, 0): 6e12}
_OTHER_FLOPS = 0.6e12
H100_FLOPS = 132 * _FLOPS_A_MULTIPROCESSOR[9, 0]


def usual_flops(device: torch.device) -> float:
    """From a table: timing would make the choices that rest on it vary, and a run's rounding with them. 0 for a CPU."""
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count * _FLOPS_A_MULTIPROCESSOR.get((card.major, card.minor), _OTHER_FLOPS)
