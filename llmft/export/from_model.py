"""Exports the model that the ranks hold."""

from typing import Any

import torch

from llmft.checkpoint.training_state import saved_weights, stored_names
from llmft.export.adapter import write_adapter
from llmft.export.weights import Target, write_export
from llmft.model.lora.adapter import adapter_of
from llmft.model.lora.merging import merged_weight
from llmft.sharding.apply import reshard
from llmft.sharding.tensors import whole


@torch.no_grad()
def export_model(model: Any, target: Target, merge_adapter: bool) -> None:
    """Every rank must call this, with its `LanguageModel`. A GPU holds one whole tensor at a time."""
    reshard(model)
    inner, adapter = model.model, adapter_of(model)
    weights = saved_weights(inner)
    if adapter is None:
        write_export(inner, lambda name: whole(weights[name].detach()), target)
    elif merge_adapter:
        write_export(adapter.merged_structure, lambda name: merged_weight(inner, name, whole), target)
    else:
        write_adapter(stored_names(weights), lambda name: whole(weights[name].detach()), target)
