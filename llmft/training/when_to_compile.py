"""Whether a run is long enough to repay compiling."""

import dataclasses

from llmft.config import Config
from llmft.memory.advice import expected_budget
from llmft.memory.budget import HOST_SECONDS_A_BLOCK
from llmft.memory.footprint import Footprint
from llmft.parallel import ranks

# Compiling takes about 30 s, and a run without it takes about a third longer.
_SHORTEST_SECONDS = 90


def repays_compiling(config: Config, footprint: Footprint, steps: int, share_tokens: int) -> bool:
    """Every rank must call this. Where memory is short, any run does: compiled blocks keep less for backward."""
    if footprint.device.type != "cuda":
        return False
    # Without the compiler, its casts take more time than its products save.
    if config.precision == "amp_fp8":
        return True
    on_device = share_tokens * footprint.flops_a_token / footprint.flops / footprint.plan.dims.context
    seconds = steps * max(on_device, footprint.shapes.block_count * HOST_SECONDS_A_BLOCK)
    uncompiled = expected_budget(config, dataclasses.replace(footprint, is_compiled=False))
    is_tight = uncompiled is None or (uncompiled.recomputed > 0 and not footprint.plan.activation_checkpointing)
    return any(ranks.gather(seconds >= _SHORTEST_SECONDS or is_tight))
