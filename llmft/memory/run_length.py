"""Whether a run is long enough to repay compiling. A fixed model: timing would make a run's rounding vary."""

import dataclasses

import torch

from llmft.config import Config
from llmft.memory.advice import expected_budget
from llmft.memory.footprint import Footprint
from llmft.memory.step_time import flops_a_token
from llmft.parallel import ranks

# Compiling takes about 40 s, and saves about a third.
_SHORTEST_SECONDS = 120
# What one multiprocessor gets done without the compiler, by compute capability. Other cards are taken to be slow.
_FLOPS_A_MULTIPROCESSOR = {(8, 0): 1.2e12, (9, 0): 2.5e12, (10, 0): 4e12}
_OTHER_FLOPS = 0.5e12
_HOST_SECONDS_A_BLOCK = 0.003


def repays_compiling(config: Config, footprint: Footprint, steps: int, share_tokens: int) -> bool:
    """Every rank must call this. Where memory is short, any run does: compiled blocks keep less for backward."""
    if footprint.device.type != "cuda":
        return False
    card = torch.cuda.get_device_properties(footprint.device)
    flops = card.multi_processor_count * _FLOPS_A_MULTIPROCESSOR.get((card.major, card.minor), _OTHER_FLOPS)
    on_device = share_tokens * flops_a_token(footprint) / flops
    seconds = steps * max(on_device, footprint.shapes.block_count * _HOST_SECONDS_A_BLOCK)
    uncompiled = expected_budget(config, dataclasses.replace(footprint, is_compiled=False))
    is_tight = uncompiled is None or (uncompiled.recomputed > 0 and not footprint.plan.activation_checkpointing)
    return any(ranks.gather(seconds >= _SHORTEST_SECONDS or is_tight))
