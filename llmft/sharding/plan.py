"""The FSDP config builder: a pure function from a model and its config to a sharding plan."""

import json
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from llmft.activations.checkpointing import Savings
from llmft.config.schema import FSDPConfig, ShardingStrategy
from llmft.parallel.dims import ParallelDims
from llmft.runtime import ConfigError, listed
from llmft.sharding.blocks import Blocks, blocks_of_classes, find_blocks, owning_their_weights

# The families that scripts/census.py has found to equal a plain transformers loop.
COVERED_FAMILIES = frozenset().union(*json.loads(Path(__file__).with_name("census.json").read_bytes()).values())


class UntestedModelWarning(UserWarning):
    """The model has the parts that sharding needs, but is of no family that llmft's tests cover."""


@dataclass(frozen=True)
class FSDPPlan:
    blocks: tuple[str, ...]
    """Module names within the transformers model. Each is a unit of FSDP; all other weights form one more."""
    strategy: ShardingStrategy | None
    """None where a lone rank does without FSDP."""
    dims: ParallelDims
    compute_dtype: torch.dtype
    activation_checkpointing: bool
    """Whether every block is recomputed from the start."""
    offload: Literal["none", "cpu", "nvme"] = "none"
    offload_path: str | None = None
    activation_cpu_offload: bool = False

    @property
    def frees_gathered_blocks(self) -> bool:
        """After their forward pass. With offload always, or the device would come to hold all weights."""
        return self.strategy in ("FULL_SHARD", "HYBRID_SHARD") or self.offload != "none"

    @property
    def keeps_gathered_weights(self) -> bool:
        """From one microbatch of a step to the next."""
        return self.strategy is not None and not self.frees_gathered_blocks

    @property
    def reduces_replicas_once(self) -> bool:
        """A step. Not with offload, since the sum so far would wait on the device."""
        return self.dims.replicas > 1 and self.offload == "none"

    @property
    def savings(self) -> Savings:
        """Those that the config asks for."""
        return Savings(len(self.blocks) * self.activation_checkpointing, len(self.blocks) * self.activation_cpu_offload)

    def with_context(self, context: int) -> Self:
        return replace(self, dims=replace(self.dims, context=context))

    def blocks_of(self, model: nn.Module) -> list[nn.Module]:
        return [model.get_submodule(name) for name in self.blocks]

    def describe(self) -> str:
        sharded = f"{self.strategy}, {self.dims.shards} shard(s) x {self.dims.replicas} replica(s)"
        layout = sharded if self.strategy else "unsharded"
        extras = {
            f"{self.dims.context} ranks share each sequence": self.dims.context > 1,
            "activation checkpointing": self.activation_checkpointing,
            "blocks' inputs on the host": self.activation_cpu_offload,
            f"offloaded to {self.offload_path or 'the host'}": self.offload != "none",
            "so gathered again for backward": self.offload != "none" and self.strategy == "SHARD_GRAD_OP",
        }
        return ", ".join([layout, f"{len(self.blocks)} blocks", *(words for words, holds in extras.items() if holds)])


def build_fsdp_plan(
    model: PreTrainedModel,
    config: FSDPConfig | None = None,
    *,
    world_size: int = 1,
    ranks_per_node: int | None = None,
    compute_dtype: torch.dtype = torch.float32,
) -> FSDPPlan:
    """Plan the sharding of `model`, which may be on the meta device and is left untouched.

    Warns about an untested family, and raises a `ValueError` for a model in which no blocks are found.
    """
    config = config or FSDPConfig()
    blocks = _named_blocks(model, config.wrap) if isinstance(config.wrap, list) else _found_blocks(model)
    recomputes = config.activation_checkpointing is True or config.activation_cpu_offload
    if recomputes and not blocks:
        raise ConfigError(
            "fsdp_config.activation_checkpointing: there are no blocks to recompute; name some in fsdp_config.wrap."
        )

    strategy = config.sharding_strategy
    shards = {"NO_SHARD": 1, "HYBRID_SHARD": ranks_per_node or world_size}.get(strategy, world_size)
    if world_size % shards:
        raise ConfigError(
            "fsdp_config.sharding_strategy: HYBRID_SHARD needs as many ranks on every node; use FULL_SHARD."
        )
    if world_size > 1:
        _refuse_skipped_layers(model)
    # Autocast does not reach experts that are stacked in one tensor; FSDP's casts do. Frozen ones need none.
    layers = (layer for layer in model.modules() if not isinstance(layer, nn.Conv1d))
    stacks = (weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim == 3)
    needs_casts = compute_dtype != torch.float32 and any(
        weight.dtype != compute_dtype or weight.requires_grad for weight in stacks
    )
    needs_fsdp = world_size > 1 or needs_casts or config.offload != "none"
    automatic: ShardingStrategy | None = "FULL_SHARD" if needs_fsdp else None
    return FSDPPlan(
        blocks=tuple(blocks),
        strategy=automatic if strategy == "auto" else strategy,
        dims=ParallelDims(world_size // shards, shards),
        compute_dtype=compute_dtype,
        activation_checkpointing=recomputes,
        offload=config.offload,
        offload_path=config.offload_path,
        activation_cpu_offload=config.activation_cpu_offload,
    )


def _found_blocks(model: PreTrainedModel) -> Blocks:
    found = find_blocks(model)
    if not found:
        raise ConfigError(
            f"{type(model).__name__} cannot be sharded: its blocks are missing, as it has no nn.ModuleList of layers. "
            "Name their classes in fsdp_config.wrap, or set it to [] to treat the whole model as one block."
        )
    blocks = owning_their_weights(model, found)
    if model.config.model_type not in COVERED_FAMILIES:
        classes = Counter(type(block).__name__ for block in blocks.values())
        rest = _weights_outside(model, blocks)
        warnings.warn(
            f"llmft's tests do not cover {type(model).__name__}. Its blocks are taken to be "
            f"{listed((f'{count} x {name}' for name, count in classes.items()), 'and') or 'none'}; "
            f"{listed(rest, 'and')} stay together outside them. If that is wrong, set fsdp_config.wrap.",
            UntestedModelWarning,
            stacklevel=3,
        )
    return blocks


def _named_blocks(model: PreTrainedModel, class_names: list[str]) -> Blocks:
    blocks = blocks_of_classes(model, class_names)
    if tied := sorted(blocks.keys() - owning_their_weights(model, blocks).keys()):
        raise ConfigError(
            f"fsdp_config.wrap: {tied[0]} shares weights with another part of the model, and would come untied; "
            f"take {type(blocks[tied[0]]).__name__} off the list."
        )
    return blocks


def _weights_outside(model: nn.Module, blocks: Blocks) -> list[str]:
    inside = tuple(f"{name}." for name in blocks)
    names = (name for name, _ in model.named_parameters(remove_duplicate=False) if not name.startswith(inside))
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))


def _refuse_skipped_layers(model: PreTrainedModel) -> None:
    for key in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
        if getattr(model.config, key, 0):
            raise ConfigError(
                f"model: with {key} each rank skips other layers, so they would wait for each other for ever; "
                f"set model.config_overrides.{key}=0.0."
            )
