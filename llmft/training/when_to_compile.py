"""Which layers a run puts on our kernels, and whether compiling too would repay its time."""

import dataclasses
import math

import torch
from torch import nn

from llmft.config import Config
from llmft.memory.budget import room_within
from llmft.memory.footprint import Footprint
from llmft.memory.forecast import budget_choices
from llmft.model.checks.layer_kinds import layers_for_kernels
from llmft.model.forward.layer_kernels import Layers
from llmft.runtime import compat

_SECONDS_TO_COMPILE = 30
# Of a compiled block's time, with the model's own layers. With all of them on our kernels it takes about as long.
_OWN_LAYERS = 1.33
# The estimate cannot tell a smaller one from none.
_LEAST_GAIN = 0.02


def layers_to_try(config: Config, model: nn.Module, footprint: Footprint) -> Layers:
    """`compile: false` leaves a model its own code."""
    has_kernels = footprint.device.type == "cuda" and footprint.plan.compute_dtype != torch.float32
    return layers_for_kernels(model) if has_kernels and compat.RUNS_OUR_KERNELS and config.compile is not False else {}


def repays_compiling(config: Config, footprint: Footprint, steps: int, share_tokens: int, limit: float) -> bool:
    """On a GPU whose tensors may take `limit`. Compiled blocks keep less for backward, so they may recompute less."""
    # Without the compiler, casts take more time than fp8's products save, but for those of fused adapters.
    if config.precision == "amp_fp8" and not (footprint.is_on_kernels and footprint.shapes.is_all_adapted):
        return True
    share_tokens = math.ceil(share_tokens / footprint.plan.dims.context)
    compiled, uncompiled = (
        _time_a_token(config, dataclasses.replace(footprint, is_compiled=each), share_tokens, limit)
        for each in (True, False)
    )
    seconds = steps * share_tokens * footprint.flops_a_token / footprint.flops
    gain = uncompiled - compiled
    return uncompiled == math.inf or (gain >= _LEAST_GAIN and seconds * gain >= _SECONDS_TO_COMPILE)


def _time_a_token(config: Config, footprint: Footprint, share_tokens: int, limit: float) -> float:
    """Infinite where so little room is left that a rough estimate should not be relied on."""
    choices = budget_choices(config, footprint, share_tokens)
    budget = choices.fastest(footprint.training, room_within(limit, footprint.resident))
    # A teacher's logits are compared by compiled code too.
    is_covered = footprint.is_on_kernels and not footprint.teacher
    safe = choices.leanest if footprint.is_compiled or is_covered else choices.roomiest
    if budget is None or budget.depth[:3] > safe.depth[:3]:
        return math.inf
    return choices.time_a_token(budget) * (1 if footprint.is_compiled or is_covered else _OWN_LAYERS)
