"""Says from a model's shapes whether a config fits a machine, and which overrides would make it."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from llmft.config import Config
from llmft.config.types import Component
from llmft.config.units import GIB
from llmft.hardware.gpu_speeds import H100_FLOPS
from llmft.memory.budget import HOST_SECONDS_A_BLOCK, MOST_TOKENS, Budget, Choices, room_within
from llmft.memory.footprint import Footprint
from llmft.memory.shapes import Shapes
from llmft.model.experts.layers import has_stacked_experts
from llmft.model.loading.architecture import caps_attention_scores
from llmft.parallel.dims import CONTEXT, ParallelDims
from llmft.runtime import compat
from llmft.sharding.plan import FSDPPlan

# Python, torch, CUDA's libraries and the compiler.
PROCESS_BYTES = 4 * GIB
# On a CPU, a larger microbatch only falls out of the caches.
_MOST_TOKENS_ON_A_CPU = 2048
_8BIT_STATE_BYTES = 2.07
# A block with experts takes about twice the launches, and their products run slower.
_HOST_FACTOR_OF_EXPERTS = 2
# Without an adapter and with one, whose small tensors each take launches of their own.
_HOST_FACTOR_UNCOMPILED = 1.3, 2
_SHARE_OF_THE_HOST = 0.85
# Of a budget's estimated memory, once that budget is known to fit.
SURE_SHARE = 0.97
_LENGTHS = range(256, 2**26, 256)


@dataclass(frozen=True)
class Machine:
    gpu_memory: float
    """Of each GPU."""
    host_memory: float = math.inf
    ranks_per_node: int = 1
    flops: float = H100_FLOPS
    """What a GPU gets done in training."""


@dataclass(frozen=True)
class Forecast:
    footprint: Footprint
    budget: Budget
    machine: Machine
    overrides: tuple[str, ...]
    time_a_token: float
    packed_tokens: int
    """Of a microbatch of short examples."""
    share_tokens: int

    @property
    def spared(self) -> float:
        """Of `gpu`, where a step is one microbatch: its activations peak before it has any gradients."""
        footprint = self.footprint
        is_one = footprint.is_packed and 0 < self.share_tokens <= self.packed_tokens
        if not is_one or not self.fits or footprint.plan.offload != "none":
            return 0
        at_the_end = footprint.with_examples_of(1).training(Budget(1))
        return min(footprint.gradients, max(0, footprint.training(self.budget) - at_the_end))

    @property
    def gpu(self) -> float:
        return self.footprint.outside_the_allocator + self.footprint.resident + self.footprint.training(self.budget)

    @property
    def host(self) -> float:
        """Of the node of rank 0, which loads the model."""
        footprint, ranks = self.footprint, self.machine.ranks_per_node
        return ranks * PROCESS_BYTES + max(ranks * footprint.on_host(self.budget), footprint.shapes.loaded_bytes)

    @property
    def fits(self) -> bool:
        return self.gpu <= self.machine.gpu_memory and self.host <= self.machine.host_memory


def expected_footprint(
    config: Config, model: PreTrainedModel, plan: FSDPPlan, device: torch.device, state_bytes: float, longest: int
) -> Footprint:
    """Before the start-up checks, whose verdicts it guesses."""
    has_experts = has_stacked_experts(model) or getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    is_packed = config.packing is not False and model.is_backend_compatible() and not model.config.is_encoder_decoder
    has_own_attention = (
        is_packed and device.type == "cuda" and plan.compute_dtype != torch.float32 and compat.HAS_VARLEN_ATTENTION
    )
    return Footprint(
        Shapes.of(model, plan.blocks),
        plan,
        device,
        state_bytes,
        longest,
        is_compiled=device.type == "cuda" if config.compile == "auto" else config.compile,
        has_fused_loss=config.fused_loss is not False,
        keeps_attention_scores=keeps_attention_scores(model, has_own_attention),
        narrows_stream=plan.compute_dtype == torch.bfloat16 and not has_experts,
        is_packed=is_packed,
    )


def keeps_attention_scores(model: PreTrainedModel, has_own_attention: bool) -> bool:
    return not has_own_attention and (not compat.has_sdpa(model) or caps_attention_scores(model.config))


def budget_choices(config: Config, footprint: Footprint, share_tokens: int) -> Choices:
    """`share_tokens` is the most that a rank gets of a step."""
    plan, longest, shapes = footprint.plan, footprint.largest, footprint.shapes
    blocks, is_gpu = shapes.block_count, footprint.device.type == "cuda"
    host_room = max(0, _SHARE_OF_THE_HOST * footprint.host_memory - footprint.on_host(Budget(longest)))
    an_input = max(1, footprint.offloaded_input(Budget(longest)))
    if (examples := config.device_train_microbatch_size) != "auto":
        share_tokens = min(share_tokens, examples * longest)
    if (tokens := config.device_train_microbatch_tokens) != "auto":
        least = most = min(tokens, max(longest, share_tokens))
    else:
        enough = MOST_TOKENS if is_gpu else _MOST_TOKENS_ON_A_CPU
        if is_gpu and plan.savings.offloaded:
            enough = int(min(enough, longest * host_room / (plan.savings.offloaded * an_input)))
        least, most = longest, max(longest, min(enough, share_tokens))
    may_recompute = plan.activation_checkpointing or config.fsdp_config.activation_checkpointing == "auto"
    launches = HOST_SECONDS_A_BLOCK * (_HOST_FACTOR_OF_EXPERTS if shapes.has_experts else 1)
    if is_gpu and not footprint.is_compiled:
        launches *= _HOST_FACTOR_UNCOMPILED[config.model.peft_config is not None]
    keeps = compat.INTERCEPTS_COMPILED_CODE and footprint.is_packed and not footprint.keeps_attention_scores
    return Choices(
        leanest=Budget(least, blocks if may_recompute else 0, plan.savings.offloaded),
        roomiest=Budget(most, plan.savings.recomputed, plan.savings.offloaded),
        block_count=blocks,
        is_offloaded=plan.offload != "none",
        host_tokens=launches * footprint.flops / (6 * max(shapes.block_products, 1)),
        largest=longest,
        attention_share=keeps * footprint.mixing_flops / footprint.flops_a_token,
        host_inputs=is_gpu * int(min(blocks, host_room / an_input)),
        has_tiles=footprint.has_tiles,
    )


def forecast(
    config: Config, footprint: Footprint, machine: Machine, share_tokens: int, overrides: tuple[str, ...] = ()
) -> Forecast:
    """With the fastest budget that fits, or else the last resort."""
    footprint = dataclasses.replace(footprint, host_memory=machine.host_memory / machine.ranks_per_node - PROCESS_BYTES)
    choices = budget_choices(config, footprint, share_tokens)
    room = room_within(machine.gpu_memory - footprint.outside_the_allocator, footprint.resident)
    limit = machine.gpu_memory - footprint.outside_the_allocator - footprint.resident
    barely = (last for last in choices.without_margin if footprint.training(last) <= limit)
    budget = choices.fastest(footprint.training, room) or next(barely, choices.last_resort)
    packed = packing_budget(config, footprint, choices, budget)
    return Forecast(footprint, budget, machine, overrides, choices.time_a_token(budget), packed.tokens, share_tokens)


def packing_budget(config: Config, footprint: Footprint, choices: Choices, budget: Budget) -> Budget:
    """`budget` is known to fit."""
    if config.device_train_microbatch_tokens != "auto":
        return budget
    return choices.for_short_examples(budget, footprint.exactly, SURE_SHARE * footprint.training(budget))


def longest_example(config: Config, footprint: Footprint, machine: Machine) -> int:
    """That fits, whatever the model's own limit."""

    def is_too_long(length: int) -> bool:
        return not forecast(auto, footprint.with_examples_of(length), machine, 0).fits

    auto = dataclasses.replace(config, device_train_microbatch_tokens="auto")
    return _LENGTHS.step * bisect.bisect_left(_LENGTHS, True, key=is_too_long)


def remedies(
    config: Config,
    footprint: Footprint,
    machine: Machine,
    share_tokens: int,
    outlook_of: Callable[..., Forecast] = forecast,
) -> list[Forecast]:
    """The sets of overrides that fit and hold nothing needless, the fastest first."""
    found: list[Forecast] = []
    levers = list(_levers(config, footprint))
    for count in range(1, len(levers) + 1):
        for chosen in itertools.combinations(levers, count):
            overrides = tuple(override for lever in chosen for override in lever)
            settings = dict(override.split("=") for override in overrides)
            if len(settings) < len(overrides) or any(_kinds(known.overrides) <= _kinds(overrides) for known in found):
                continue
            outlook = outlook_of(*_overridden(config, footprint, settings), machine, share_tokens, overrides)
            if outlook.fits:
                found.append(outlook)
    offloads = ["none", "cpu", "nvme"]
    return sorted(found, key=lambda outlook: (offloads.index(outlook.footprint.plan.offload), outlook.time_a_token))


def to_8_bits(optimizer: Component) -> tuple[str, ...]:
    """The name alone would drop the default's arguments for torch's, with fifty times the rate."""
    kept = {name: value for name, value in optimizer.arguments.items() if name in ("lr", "weight_decay")}
    # That of torch's Adams and Composer's.
    kept.setdefault("lr", 1e-3)
    if optimizer.name == "decoupled_adamw":
        # Its decay is not multiplied by the rate. The defaults are Composer's.
        kept["weight_decay"] = f"{kept.get('weight_decay', 1e-5) / (kept['lr'] or 1e-3):g}"
    return "optimizer.name=adamw_8bit", *(f"optimizer.{name}={value}" for name, value in kept.items())


def _kinds(overrides: tuple[str, ...]) -> set[str]:
    """The smallest context that fits stands for all."""
    return {CONTEXT if override.startswith(CONTEXT) else override for override in overrides}


def _levers(config: Config, footprint: Footprint) -> Iterator[tuple[str, ...]]:
    plan = footprint.plan
    if config.device_train_microbatch_tokens != "auto":
        yield ("device_train_microbatch_tokens=auto",)
    if config.fsdp_config.activation_checkpointing is False:
        yield ("fsdp_config.activation_checkpointing=auto",)
    sizes = range(plan.dims.context + 1, plan.dims.world_size + 1) if footprint.is_packed else ()
    yield from ((f"{CONTEXT}={size}",) for size in sizes if plan.dims.world_size % size == 0)
    if plan.strategy and (plan.dims.replicas > 1 or not plan.frees_gathered_blocks):
        yield ("fsdp_config.sharding_strategy=FULL_SHARD",)
    if config.optimizer.name in ("adamw", "decoupled_adamw"):
        yield to_8_bits(config.optimizer)
    if plan.offload == "none":
        yield ("fsdp_config.offload=cpu",)
    if plan.offload != "nvme":
        yield "fsdp_config.offload=nvme", "fsdp_config.offload_path=offload"


def _overridden(config: Config, footprint: Footprint, settings: Mapping[str, str]) -> tuple[Config, Footprint]:
    plan: dict[str, Any] = {}
    if "device_train_microbatch_tokens" in settings:
        config = dataclasses.replace(config, device_train_microbatch_tokens="auto")
    if "fsdp_config.activation_checkpointing" in settings:
        fsdp_config = dataclasses.replace(config.fsdp_config, activation_checkpointing="auto")
        config = dataclasses.replace(config, fsdp_config=fsdp_config)
    if "fsdp_config.offload" in settings:
        plan |= {"offload": settings["fsdp_config.offload"], "strategy": footprint.plan.strategy or "FULL_SHARD"}
    if "fsdp_config.sharding_strategy" in settings:
        plan |= {"strategy": "FULL_SHARD", "dims": ParallelDims(1, footprint.plan.dims.world_size)}
    context = int(settings.get(CONTEXT, footprint.plan.dims.context))
    state_bytes = _8BIT_STATE_BYTES if "optimizer.name" in settings else footprint.state_bytes
    changed = dataclasses.replace(footprint, plan=dataclasses.replace(footprint.plan, **plan), state_bytes=state_bytes)
    return config, changed.with_context(context)
