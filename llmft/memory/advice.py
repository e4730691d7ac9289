"""Refuses a model that cannot fit before it is moved, and words the settings that would help."""

import dataclasses
import math

from composer.utils import dist

from llmft.config import Config
from llmft.config.units import parse_size, shown
from llmft.hardware.device_memory import tensor_limit
from llmft.memory.budget import Budget, room_within
from llmft.memory.footprint import Footprint
from llmft.memory.forecast import Machine, budget_choices, remedies, to_8_bits
from llmft.model.checks.layout import LONGEST_PROBE
from llmft.parallel import ranks
from llmft.parallel.dims import CONTEXT
from llmft.runtime import ConfigError, listed

_ENOUGH_TO_TUNE_KERNELS = 16384


def require_room(config: Config, footprint: Footprint) -> None:
    """Only what is certain counts: weights, gradients and optimizer state."""
    if footprint.device.type != "cuda":
        return
    leanest = budget_choices(config, footprint, 0).leanest
    sides = {
        "the GPU": (footprint.resident, tensor_limit(footprint.device)),
        "the host": (footprint.on_host(leanest), footprint.host_memory),
    }
    with ranks.together():
        for side, (needed, there) in sides.items():
            if needed > there:
                raise ConfigError(
                    f"model: its weights, gradients and optimizer state take {shown(needed)} a rank, but {side} has "
                    f"{shown(there)} for them; {_ways_to_fit(config, footprint)}."
                )


def is_short_of_memory(config: Config, footprint: Footprint) -> bool:
    """Whether the largest example may not fit if nothing is recomputed. Every rank must call this."""
    limit = min(parse_size(config.max_device_memory or "") or math.inf, footprint.host_memory)
    limit = tensor_limit(footprint.device) if footprint.device.type == "cuda" else limit
    wasteful = dataclasses.replace(footprint, is_compiled=False, has_fused_loss=False, keeps_attention_scores=True)
    return any(ranks.gather(wasteful.training(Budget(footprint.largest)) > room_within(limit, footprint.resident)))


def tokens_for_checks(config: Config, footprint: Footprint) -> int:
    """About the budget to come, which the start-up checks run before. Every rank must call this."""
    choices = budget_choices(config, footprint, _ENOUGH_TO_TUNE_KERNELS)
    is_gpu = footprint.device.type == "cuda"
    room = room_within(min(ranks.gather(tensor_limit(footprint.device))), footprint.resident) if is_gpu else math.inf
    budget = choices.fastest(footprint.training, room) or Budget(min(footprint.largest, choices.leanest.tokens))
    return budget.tokens * footprint.plan.dims.context


def single_example_problem(config: Config, footprint: Footprint, tokens: int) -> str:
    return f"a single example of {tokens:,} tokens does not fit; {_ways_to_fit(config, footprint)}."


def _ways_to_fit(config: Config, footprint: Footprint) -> str:
    """First the overrides that the estimate finds to be enough, then what else lowers memory."""
    ways, plan = [], footprint.plan
    if footprint.device.type == "cuda":
        gpu, ranks_here = tensor_limit(footprint.device) + footprint.outside_the_allocator, dist.get_local_world_size()
        machine = Machine(gpu, ranks_here * footprint.host_memory, ranks_here)
        ways += [f"add {' '.join(way.overrides)}" for way in remedies(config, footprint, machine, 0)[:2]]
    if not ways:
        possible = {
            "fsdp_config.activation_checkpointing=auto": config.fsdp_config.activation_checkpointing is False,
            " ".join(to_8_bits(config.optimizer)): footprint.state_bytes > 4,
            "fsdp_config.offload=cpu": plan.offload == "none",
        }
        ways += [f"set {setting}" for setting, helps in possible.items() if helps]
    if config.model.quantization is None:
        ways.append("set model.quantization=nf4" if config.model.peft_config else "use LoRA (model.peft_config)")
    shares = (
        f" that share each example ({CONTEXT})" if footprint.is_packed and footprint.longest > LONGEST_PROBE else ""
    )
    return listed([*ways, "lower max_seq_len", f"add GPUs{shares}"])
