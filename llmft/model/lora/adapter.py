"""Adds peft's LoRA layers to a model in place, and freezes, and perhaps quantizes, the rest."""

import contextlib
import copy
import os
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, cast

import peft
import torch
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from llmft.config import ModelConfig
from llmft.config.adapter import KEY, lora_settings
from llmft.kinds import Kind
from llmft.model.experts.layers import grouped_layers, has_stacked_experts
from llmft.model.loading.deferred import values_of, without_weights
from llmft.model.loading.new_tokens import NewTokens
from llmft.model.loading.ties import note_untied_head, tie, tied_names
from llmft.model.loading.towers import tower_names, towers_aside
from llmft.model.lora.dora import DoraLinear, start_at_the_bases_sizes
from llmft.model.lora.experts import ExpertsAdapter, full_targets
from llmft.model.lora.nf4 import quantize_blocks
from llmft.model.lora.targets import (
    can_merge,
    has_tied_head,
    linear_names,
    require_effect,
)
from llmft.model.lora.token_rows import (
    frozen_tables,
    frozen_token_layers,
    is_plain_embedding,
    rows_by_layer,
    train_rows,
)
from llmft.runtime import ConfigError, first_line, listed, say
from llmft.sharding.blocks import find_blocks

NAME = "default"


@dataclass
class Adapter:
    config: peft.LoraConfig
    merged_structure: PreTrainedModel
    """The plain model that merging gives, on the meta device."""
    frozen_dtype: torch.dtype
    new_tokens: NewTokens
    was_tied: bool
    row_token_ids: list[int] = field(default_factory=list)
    """The tokens whose rows train in an embedding and a head that are frozen, since the base has never learned them."""
    frozen_names: frozenset[str] = frozenset()
    """Of the adapter's own weights that do not train."""


def adapter_of(model: nn.Module) -> Adapter | None:
    return next(filter(None, (vars(module).get("llmft_adapter") for module in (model, *model.children()))), None)


def add_adapter(
    model: PreTrainedModel,
    config: ModelConfig,
    kind: Kind,
    frozen_dtype: torch.dtype,
    device: torch.device,
    new_tokens: NewTokens,
    stored: Collection[str] = (),
) -> None:
    """The model may be on the meta device. Quantizing uses `device` for a few rows at a time.

    `stored` names the weights of the checkpoint that the run goes on from.
    """
    assert config.peft_config is not None
    settings = lora_settings(config.peft_config)
    if settings.setdefault("task_type", kind.peft_task) != kind.peft_task:
        raise ConfigError(f"{KEY}.task_type: {settings['task_type']} is not for {kind.words} models; remove the key.")
    experts = list(grouped_layers(model).values())
    if config.quantization and has_stacked_experts(model) and not experts:
        raise ConfigError(
            f"model.quantization: most weights of {type(model).__name__} are stacked experts of a kind that "
            "cannot be quantized; remove it, and use fsdp_config.offload if memory is short."
        )
    structure = without_weights(model)
    named_rows = settings.pop("trainable_token_indices", None)
    if kind.scores and isinstance(named_rows, dict) and config.pretrained_lora_id_or_path:
        # That adapter may be of a model that writes, whose head this one lacks.
        paths = [f".{name}" for name, _ in model.named_modules()]
        named_rows = {end: ids for end, ids in named_rows.items() if any(path.endswith(f".{end}") for path in paths)}
    if new_parts := kind.new_parts(model):
        settings["modules_to_save"] = list(dict.fromkeys([*settings.get("modules_to_save", ()), *new_parts]))
    if new_tokens and not (kind.packs and _can_train_rows(model, settings, stored)):
        settings |= _training_embeddings(model, settings, stored)
    source = config.pretrained_model_name_or_path
    was_tied = has_tied_head(model)
    with towers_aside(model) if kind.scores and config.pretrained else contextlib.nullcontext():
        lora_config = _inject(model, settings, stored)
    # T5 scales its logits only if its config says that they are tied.
    if kind.has_encoder and was_tied and not has_tied_head(model):
        raise ConfigError(f"{KEY}: an encoder-decoder's head must stay tied to its embedding; train neither of them.")
    require_effect(model, lora_settings(config.peft_config), lora_config.target_parameters or [])
    lora_config.base_model_name_or_path = os.path.abspath(source) if os.path.isdir(source) else source
    lora_config.revision = config.revision
    lora_config.trainable_token_indices = rows_by_layer(model, named_rows, was_tied) or None

    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = values_of(weight.data).float() if weight.requires_grad else weight.data.to(frozen_dtype)
    _tie_as_merged(structure, model)
    if config.quantization:
        towers = tuple(f"{name}." for name in tower_names(model))
        blocks = [block for name, block in find_blocks(model).items() if not name.startswith(towers)]
        quantize_blocks(blocks, experts, device)
    start_at_the_bases_sizes(model)
    # No file of the base's has their new rows.
    layers = (model.get_input_embeddings(), model.get_output_embeddings()) if new_tokens else ()
    grown = [name for name, layer in model.named_modules() if layer in layers and isinstance(layer, lora.LoraLayer)]
    own = frozenset(f"{name}.base_layer.{part}" for name in grown for part in ("weight", "bias"))
    vars(model)["llmft_adapter"] = Adapter(lora_config, structure, frozen_dtype, new_tokens, was_tied, frozen_names=own)


def train_token_rows(model: PreTrainedModel, token_ids: list[int]) -> None:
    """These, after those that the config names."""
    adapter = adapter_of(model)
    assert adapter is not None
    layers = dict.fromkeys(frozen_token_layers(model, adapter.was_tied), token_ids)
    for table in frozen_tables(model):
        layers[table] = [token for token in token_ids if token in adapter.new_tokens and token < len(table.weight)]
    named = cast(Any, adapter.config.trainable_token_indices) or {}
    rows = {
        name: ids
        for name, layer in model.named_modules()
        if layer in layers and (ids := list(dict.fromkeys([*named.get(name, ()), *layers[layer]])))
    }
    train_rows({model.get_submodule(name): ids for name, ids in rows.items()})
    adapter.row_token_ids, adapter.config.trainable_token_indices = token_ids * bool(layers), rows or None


def _inject(model: PreTrainedModel, settings: dict[str, Any], stored: Collection[str]) -> peft.LoraConfig:
    embedding = model.get_input_embeddings()
    try:
        with warnings.catch_warnings():
            # We untie what comes apart, peft finds the layout by itself, and what is excluded may be gone already.
            warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out|exclude_modules)")
            # It overlooks stacks of experts, and we check the patterns ourselves.
            warnings.filterwarnings("ignore", ".*_pattern keys did not match")
            targets = full_targets(model, settings, stored)
            config = peft.LoraConfig(**copy.deepcopy(settings | targets))
            peft.inject_adapter_in_model(config, model, NAME)
    except ConfigError:
        raise
    except (ValueError, TypeError, re.error) as error:
        names = listed(linear_names(model, short=True), "and")
        raise ConfigError(f"{KEY}: {first_line(error)}. The model's linear layers are {names}.") from None
    if model.config.get_text_config() is not model.config:
        targets["target_modules"] = [name for name, part in model.named_modules() if can_merge(part, embedding)]
    # peft has shortened them to names that a stack of experts or a tower's layer may have too.
    vars(config).update(targets)
    for name, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            # The wrapper holds the frozen original too, and would hide a head from the fused loss.
            model.set_submodule(name, module.modules_to_save[NAME])
        elif can_merge(module, embedding):
            # Autocast converts the input, and without a copy in fp32.
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]
            if config.use_dora and type(module) is not lora.Linear:
                raise ConfigError(
                    f"{KEY}.use_dora: {name} is an embedding, and llmft has DoRA for linear layers; leave it out."
                )
            module.__class__ = DoraLinear if config.use_dora else type(module)
        elif isinstance(module, lora.ParamWrapper):
            module.__class__ = ExpertsAdapter
        elif isinstance(module, lora.LoraLayer):
            raise ConfigError(
                f"{KEY}.target_modules: {name} is no linear layer or plain embedding, so llmft cannot shard and "
                f"merge its adapter; choose among {listed(linear_names(model, short=True), 'and')}."
            )
    return config


def _can_train_rows(model: Any, settings: dict[str, Any], stored: Collection[str]) -> bool:
    """Not if the embedding or the head trains in another way, as both do in some stored runs."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in (embedding, head)]
    others = str([settings.get("target_modules"), settings.get("modules_to_save")])
    is_taken = any(name.rpartition(".")[2] in others or f"{name}.weight" in stored for name in names)
    return is_plain_embedding(embedding) and (head is None or type(head) is nn.Linear) and not is_taken


def _training_embeddings(model: PreTrainedModel, settings: dict[str, Any], stored: Collection[str]) -> dict[str, Any]:
    """A frozen model could never learn to read a new token, or to write it."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    given = settings.get("modules_to_save", [])
    names = [name for name, module in model.named_modules() if module in (embedding, head)]
    targets = settings["target_modules"] if isinstance(settings.get("target_modules"), list) else []
    # An adapter of its own will do, but some stored runs train it whole.
    adapted = [name for name in names if name.endswith(tuple(targets)) and f"{name}.weight" not in stored]
    if not (missing := [name for name in names if not name.endswith(tuple(given)) and name not in adapted]):
        return {}
    say(f"LoRA: there are new tokens, so all of {listed(missing, 'and')} is trained too.")
    is_tied = has_tied_head(model) and not adapted
    return {"modules_to_save": [*given, *missing], "ensure_weight_tying": settings.get("ensure_weight_tying", is_tied)}


def _tie_as_merged(structure: PreTrainedModel, model: nn.Module) -> None:
    """A weight comes untied where it has an adapter, or where a copy of it trains."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    names = [name for name, _ in structure.named_parameters(remove_duplicate=False)]
    tie(structure, tied_names((name, weights.get(name, torch.empty(0))) for name in names))
    note_untied_head(structure)
