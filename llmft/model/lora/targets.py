"""Which modules can take an adapter, and whether each setting has found one. peft passes over those that have not."""

import re
from typing import Any

from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from llmft.config.adapter import KEY
from llmft.model.experts.layers import has_stacked_experts
from llmft.model.lora.dora import DoraLinear
from llmft.runtime import ConfigError, listed, nearest


def linear_names(model: Any, short: bool = False) -> list[str]:
    head = model.get_output_embeddings()
    names = [
        name.removesuffix(".base_layer")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and ".lora_" not in name
    ]
    return list(dict.fromkeys(name.rpartition(".")[2] if short else name for name in names))


def has_tied_head(model: Any) -> bool:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    has_adapter = isinstance(embedding, lora.LoraLayer) or isinstance(head, lora.LoraLayer)
    return head is not None and not has_adapter and head.weight is embedding.weight


def can_merge(layer: nn.Module, token_embedding: nn.Module) -> bool:
    """Some embeddings of positions are called with other things than indices."""
    if type(layer) is lora.Embedding:
        return type(layer.base_layer) is nn.Embedding or layer.base_layer is token_embedding
    return type(layer) in (lora.Linear, DoraLinear)


def require_named_modules(model: nn.Module, settings: dict[str, Any]) -> None:
    """Before the adapter is added."""
    paths = [f".{name}" for name, _ in model.named_modules(remove_duplicate=False)]
    for key in ("target_modules", "exclude_modules", "modules_to_save"):
        for name in settings[key] if isinstance(settings.get(key), list) else ():
            if not any(path.endswith(name if key == "modules_to_save" else f".{name}") for path in paths):
                advice = f"its linear layers are {listed(linear_names(model, short=True), 'and')}."
                if has_stacked_experts(model):
                    advice = f"its experts are stacked, and go in target_parameters or with all-linear, and {advice}"
                elif close := nearest(name, {path.rpartition(".")[2] for path in paths}):
                    advice = f"did you mean {close}?"
                raise ConfigError(f"{KEY}.{key}: {type(model).__name__} has no module {name}; {advice}")


def require_effect(model: Any, settings: dict[str, Any], stacks: list[str]) -> None:
    """After it is added, also to these stacks of experts."""
    adapted = [name for name, module in model.named_modules() if isinstance(module, lora.Linear | lora.Embedding)]
    adapted += stacks
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern in settings.get(key, ()):
            if not any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in adapted):
                raise ConfigError(f"{KEY}.{key}: no module with an adapter is named {pattern}; mend or remove it.")
    layers = settings.get("layers_to_transform", [])
    for number in layers if isinstance(layers, list) else [layers]:
        if not any(f".{number}." in name for name in adapted):
            raise ConfigError(f"{KEY}.layers_to_transform: no layer {number} has a target module; they count from 0.")
    if settings.get("ensure_weight_tying"):
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if isinstance(embedding, lora.LoraLayer) or isinstance(head, lora.LoraLayer):
            raise ConfigError(
                f"{KEY}.ensure_weight_tying: tied adapters cannot be sharded; remove it, or move the embedding and "
                "the head from target_modules to modules_to_save."
            )
        if not has_tied_head(model):
            raise ConfigError(
                f"{KEY}.ensure_weight_tying: peft does not tie this model's head and embedding; remove it, or if the "
                "model ties them, name lm_head in modules_to_save."
            )
