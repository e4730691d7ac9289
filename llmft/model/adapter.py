"""Adds peft's LoRA layers to a model in place, and freezes, and perhaps quantizes, the rest."""

import copy
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llmft.config.adapter import KEY, lora_settings
from llmft.config.schema import ModelConfig
from llmft.console import say
from llmft.errors import ConfigError, first_line, listed, nearest
from llmft.model.nf4 import NF4Linear
from llmft.model.ties import note_untied_head, tie, tied_names
from llmft.parallel.blocks import find_blocks

NAME = "default"


@dataclass
class Adapter:
    config: peft.LoraConfig
    merged_structure: PreTrainedModel
    """The plain model that merging gives, on the meta device."""
    frozen_dtype: torch.dtype
    new_token_ids: list[int]


def adapter_of(model: nn.Module) -> Adapter | None:
    return next(filter(None, (vars(module).get("llmft_adapter") for module in (model, *model.children()))), None)


def add_adapter(
    model: PreTrainedModel,
    config: ModelConfig,
    frozen_dtype: torch.dtype,
    device: torch.device,
    new_token_ids: Sequence[int] = (),
) -> None:
    """The model may be on the meta device. Quantizing uses `device` for a few rows at a time."""
    assert config.peft_config is not None
    settings = lora_settings(config.peft_config)
    _require_named_modules(model, settings)
    if config.quantization and _has_stacked_experts(model):
        raise ConfigError(
            f"model.quantization: most weights of {type(model).__name__} are stacked experts, which are not linear "
            "layers and would stay as they are; remove it, and use fsdp_config.offload if memory is short."
        )
    structure = _without_weights(model)
    settings |= _leaving_experts_out(model, settings) | (_training_embeddings(model, settings) if new_token_ids else {})
    source = config.pretrained_model_name_or_path
    lora_config = _inject(model, settings)
    lora_config.base_model_name_or_path = os.path.abspath(source) if os.path.isdir(source) else source

    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(torch.float32 if weight.requires_grad else frozen_dtype)
    _tie_as_merged(structure, model)
    if config.quantization:
        _quantize_blocks(model, device)
    vars(model)["llmft_adapter"] = Adapter(lora_config, structure, frozen_dtype, list(new_token_ids))


def _inject(model: PreTrainedModel, settings: dict[str, Any]) -> peft.LoraConfig:
    try:
        with warnings.catch_warnings():
            # We untie what comes apart, and peft finds the layout by itself.
            warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")
            config = peft.LoraConfig(**copy.deepcopy(settings))
            peft.inject_adapter_in_model(config, model, NAME)
    except (ValueError, TypeError, re.error) as error:
        names = listed(_linear_names(model, short=True), "and")
        raise ConfigError(f"{KEY}: {first_line(error)}. The model's linear layers are {names}.") from None
    for name, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            # The wrapper holds the frozen original too, and would hide a head from the fused loss.
            model.set_submodule(name, module.modules_to_save[NAME])
        elif type(module) in (lora.Linear, lora.Embedding):
            # Autocast converts the input, and without a copy in fp32.
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]
        elif isinstance(module, lora.LoraLayer):
            raise ConfigError(
                f"{KEY}.target_modules: {name} is no linear layer or embedding, so llmft cannot shard and merge its "
                f"adapter; choose among {listed(_linear_names(model, short=True), 'and')}."
            )
    return config


def _require_named_modules(model: nn.Module, settings: dict[str, Any]) -> None:
    """peft passes over a name that matches nothing, as long as another does."""
    paths = [f".{name}" for name, _ in model.named_modules(remove_duplicate=False)]
    for key in ("target_modules", "exclude_modules", "modules_to_save"):
        for name in settings[key] if isinstance(settings.get(key), list) else ():
            if not any(path.endswith(name if key == "modules_to_save" else f".{name}") for path in paths):
                close = nearest(name, {path.rpartition(".")[2] for path in paths})
                linear = listed(_linear_names(model, short=True), "and")
                advice = f"did you mean {close}?" if close else f"its linear layers are {linear}."
                raise ConfigError(f"{KEY}.{key}: {type(model).__name__} has no module {name}; {advice}")


def _linear_names(model: Any, short: bool = False) -> list[str]:
    head = model.get_output_embeddings()
    names = [
        name.removesuffix(".base_layer")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and ".lora_" not in name
    ]
    return list(dict.fromkeys(name.rpartition(".")[2] if short else name for name in names))


def _has_stacked_experts(model: nn.Module) -> bool:
    return any("expert" in name and weight.ndim == 3 for name, weight in model.named_parameters())


def _leaving_experts_out(model: nn.Module, settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("target_modules") != "all-linear" or not _has_stacked_experts(model):
        return {}
    say("LoRA: the stacked experts and their router are not linear layers, and stay frozen.")
    return {"target_modules": _linear_names(model)}


def _training_embeddings(model: PreTrainedModel, settings: dict[str, Any]) -> dict[str, Any]:
    """A frozen model could never learn to read a new token, or to write it."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    given = settings.get("modules_to_save", [])
    names = [name for name, module in model.named_modules() if module in (embedding, head)]
    if not (missing := [name for name in names if not name.endswith(tuple(given))]):
        return {}
    say(f"LoRA: the chat template adds tokens, so all of {listed(missing, 'and')} is trained too.")
    is_tied = head is not None and head.weight is embedding.weight
    return {"modules_to_save": [*given, *missing], "ensure_weight_tying": settings.get("ensure_weight_tying", is_tied)}


def _without_weights(model: PreTrainedModel) -> PreTrainedModel:
    kept = {id(item): item for item in [model.config, *model.buffers()]}
    return copy.deepcopy(model, kept | {id(weight): nn.Parameter(weight.to("meta")) for weight in model.parameters()})


def _tie_as_merged(structure: PreTrainedModel, model: nn.Module) -> None:
    """A weight comes untied where it has an adapter, or where a copy of it trains."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    names = [name for name, _ in structure.named_parameters(remove_duplicate=False)]
    tie(structure, tied_names((name, weights.get(name, torch.empty(0))) for name in names))
    note_untied_head(structure)


def _quantize_blocks(model: nn.Module, device: torch.device) -> None:
    for block in find_blocks(model).values():
        for name in [name for name, module in block.named_modules() if type(module) in (nn.Linear, Conv1D)]:
            layer: Any = block.get_submodule(name)
            if not layer.weight.requires_grad:
                block.set_submodule(name, NF4Linear(layer, device))
