"""The weights of a plain model, from those of one that may have an adapter and a quantized base."""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import nn

from llmft.model.adapter import NAME
from llmft.model.nf4 import NF4Linear


@torch.no_grad()
def merged_weight(model: nn.Module, name: str, whole: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`name` is one of the plain model's. `whole` gathers a sharded tensor."""
    path, _, attribute = name.rpartition(".")
    layer: Any = model.get_submodule(path)
    base: Any = layer.get_base_layer() if isinstance(layer, lora.LoraLayer) else layer
    if attribute != "weight":
        return whole(getattr(base, attribute))
    # Decoded, not the original: the adapter has learned to make up for the rounding.
    weight = base.decoded(whole(base.codes), whole(base.scales)) if isinstance(base, NF4Linear) else whole(base.weight)
    if isinstance(layer, lora.Embedding):
        change = (whole(layer.lora_embedding_B[NAME]) @ whole(layer.lora_embedding_A[NAME])).T
    elif isinstance(layer, lora.Linear):
        change = whole(layer.lora_B[NAME].weight) @ whole(layer.lora_A[NAME].weight)  # type: ignore[arg-type]
        change = change.T if layer.fan_in_fan_out else change
    else:
        return weight
    return change.mul_(layer.scaling[NAME]).add_(weight)
