"""What a job expects of memory: before the start-up checks, and with their verdicts."""

import dataclasses
import math
from collections.abc import Collection

import torch

from llmft.batches.microbatch import Layout
from llmft.config import Config
from llmft.data.steps.dealing import BaseSteps, longest_sequence
from llmft.hardware.gpu_speeds import usual_flops
from llmft.memory.footprint import Footprint
from llmft.memory.forecast import expected_footprint, keeps_attention_scores
from llmft.model.checks.last_mlp import largest_part
from llmft.model.checks.layer_kinds import cover
from llmft.objectives.language_model import LanguageModel
from llmft.optim.optimizers import state_bytes
from llmft.parallel import ranks
from llmft.sharding.journal import Journal
from llmft.sharding.plan import FSDPPlan
from llmft.training.algorithms.auto_microbatching import AutoMicrobatching


def first_footprint(
    config: Config,
    model: LanguageModel,
    plan: FSDPPlan,
    device: torch.device,
    optimizer: torch.optim.Optimizer | None,
    steps: Collection[BaseSteps],
    teacher: Footprint | None,
) -> Footprint:
    """Every rank must call this. `optimizer` is one like the job's, if that is known yet."""
    state, longest = state_bytes(optimizer) if optimizer else 0, longest_sequence(steps)
    footprint = expected_footprint(config, model.model, plan, device, state, longest)
    flops, answers = min(ranks.gather(usual_flops(device))), max(1, len(model.objective.answers))
    return dataclasses.replace(footprint, flops=flops, teacher=teacher, answers=answers).with_context(plan.dims.context)


def build_microbatching(
    config: Config,
    model: LanguageModel,
    first: Footprint,
    optimizer: torch.optim.Optimizer,
    journal: Journal,
    steps: Collection[BaseSteps],
) -> AutoMicrobatching:
    footprint = dataclasses.replace(
        first,
        state_bytes=state_bytes(optimizer),
        is_compiled=model.paths.compiled,
        is_on_kernels=cover(model.paths.layers, first.plan.blocks_of(model.model)),
        has_fused_loss=model.paths.fused_loss,
        keeps_attention_scores=keeps_attention_scores(model.model, model.paths.tiled_attention),
        narrows_stream=model.paths.narrows_stream,
        # Norms alone would save next to nothing.
        has_tiles=any(largest_part(block) in own.tiled_parts for block, own in model.paths.shortcuts.items()),
        is_packed=model.paths.layout is Layout.PACKED,
    )
    dims = footprint.plan.dims
    share_tokens = math.ceil(max(each.large_share(dims.data_ranks) for each in steps) / dims.context)
    return AutoMicrobatching(config, model, footprint, journal, share_tokens)
