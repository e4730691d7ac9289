"""Exports the model that the ranks hold."""

from collections.abc import Collection
from pathlib import Path

import torch

from llmft.checkpoint.export import write_export
from llmft.checkpoint.export_adapter import write_adapter
from llmft.checkpoint.model_card import ModelCard
from llmft.checkpoint.model_files import write_model_files
from llmft.checkpoint.storage import Storage
from llmft.checkpoint.training_state import saved_weights
from llmft.model.adapter import adapter_of
from llmft.model.language_model import LanguageModel
from llmft.model.merging import merged_weight
from llmft.parallel import ranks
from llmft.parallel.shard import reshard
from llmft.parallel.tensors import whole


@torch.no_grad()
def export_model(
    model: LanguageModel,
    destination: Storage,
    dtype: torch.dtype,
    stop_token_ids: Collection[int] = (),
    merge_adapter: bool = True,
    card: ModelCard | None = None,
    step: int = 0,
) -> None:
    """Every rank must call this. A GPU holds one whole tensor at a time."""
    reshard(model)
    inner, adapter = model.model, adapter_of(model)
    weights, merges = saved_weights(inner), adapter is not None and merge_adapter

    def read(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = merged_weight(inner, name, whole).to(dtype) if merges else whole(weights[name].detach().to(dtype))
        return tensor.detach().cpu().contiguous() if ranks.rank() == 0 else torch.empty(0)

    def add_model_files(folder: Path) -> None:
        write_model_files(model, folder, dtype, stop_token_ids)
        if card is not None:
            card.write(folder, model.kind, step, is_adapter=adapter is not None and not merges)

    if adapter is None or merges:
        write_export(inner if adapter is None else adapter.merged_structure, destination, dtype, read, add_model_files)
    else:
        write_adapter(weights, destination, dtype, read, add_model_files)
