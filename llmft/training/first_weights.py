"""Gives a new adapter the weights of the one that the run starts from."""

from pathlib import Path
from typing import Any

import torch

from llmft.export.adapter import peft_name
from llmft.model.lora.adapter import adapter_of
from llmft.model.lora.token_rows import ROWS, has_trained_rows
from llmft.run.first_adapter import first_weights, short_name
from llmft.run.identity import FIRST_ADAPTER
from llmft.runtime import ConfigError, listed, say


@torch.no_grad()
def load_first_weights(model: Any, folder: Path, allow_unused: bool) -> None:
    """On rank 0, before sharding. A layer that the adapter did not have starts without effect."""
    given, adapter, vocabulary = first_weights(folder), adapter_of(model), model.config.get_text_config().vocab_size
    assert adapter is not None
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (tensor := given.pop(short_name(peft_name(name)), None)) is None:
            continue
        # The rows that the adapter names come first, and so do the tokens that it knew.
        place = weight[: len(tensor)] if name.endswith(ROWS) else weight
        place = place[
            tuple(
                slice(size if own == vocabulary else None) for own, size in zip(place.shape, tensor.shape, strict=False)
            )
        ]
        if not weight.requires_grad and name not in adapter.frozen_names:
            _take_whole_matrix(model.get_submodule(name.rpartition(".")[0]), name, weight, tensor)
        elif place.shape == tensor.shape:
            place.copy_(tensor)
        else:
            raise ConfigError(
                f"{FIRST_ADAPTER}: its {name} has the shape {list(tensor.shape)}, and the model's "
                f"{list(weight.shape)}; name the model and the tokenizer that it was trained with."
            )
    if model.get_output_embeddings() is None:
        # A scoring model has no use for the rows of a head that writes.
        given = {name: tensor for name, tensor in given.items() if "trainable_tokens_delta" not in name}
    if given:
        problem = f"{FIRST_ADAPTER}: the model has no place for its {listed(given, 'and', limit=4)}"
        if not allow_unused:
            raise ConfigError(
                f"{problem}; name the model that it was trained with and leave model.peft_config unset, "
                "or set model.allow_unused_weights=true to leave them out."
            )
        say(f"{problem}. They are left out.")


def _take_whole_matrix(layer: Any, name: str, weight: torch.Tensor, tensor: torch.Tensor) -> None:
    """peft stores a frozen embedding whole if it has an adapter, or if tokens were added."""
    rows, is_same = min(len(weight), len(tensor)), torch.zeros(1, dtype=torch.bool)
    if tensor.shape[1:] == weight.shape[1:]:
        narrowest = min(weight.dtype, tensor.dtype, key=lambda dtype: dtype.itemsize)
        is_same = (weight[:rows].to(narrowest) == tensor[:rows].to(narrowest)).reshape(rows, -1).all(1)
        if has_trained_rows(layer) and weight.ndim == 2:
            is_stored = layer.trained_ids < rows
            layer.trained_rows[is_stored] = tensor[layer.trained_ids[is_stored]].float()
            is_same[layer.trained_ids[is_stored]] = True
    if not is_same.all():
        raise ConfigError(
            f"{FIRST_ADAPTER}: it brings another {name} than the model's; name the model and the tokenizer that it "
            "was trained with, or add that layer to model.peft_config.modules_to_save."
        )
