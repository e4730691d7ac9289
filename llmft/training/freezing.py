"""Freezes the weights that `optimizer.disable_grad` names, and spares them their copy in fp32."""

from typing import Any

import torch

from llmft.checkpoint.load import Checkpoint
from llmft.checkpoint.training_state import stored_names
from llmft.config.types import Component
from llmft.model.lora.adapter import adapter_of
from llmft.optim.groups import weights_to_freeze
from llmft.parallel import ranks


def freeze(model: Any, optimizer: Component, dtype: torch.dtype, start: Checkpoint | None = None) -> None:
    """Every rank must call this, before sharding. A matrix takes `dtype` only where that loses no bit of it."""
    frozen = set(weights_to_freeze(model, optimizer))
    named = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight in frozen}
    for weight in frozen:
        weight.requires_grad_(False)
    if (adapter := adapter_of(model)) is not None:
        adapter.frozen_names |= frozenset(named)
        return
    matrices = {name: weight for name, weight in model.named_parameters() if weight in frozen and weight.ndim > 1}
    if start is not None:
        # Its values will replace these.
        names, saved = stored_names(model.state_dict(keep_vars=True)), start.state["weights"]
        for name, weight in matrices.items():
            is_narrow = names[name] in saved and start.layout(saved[names[name]])[1] == dtype
            weight.data = torch.empty_like(weight, dtype=dtype if is_narrow else torch.float32)
    elif matrices and dtype != torch.float32:
        exact = [name for name, weight in matrices.items() if weight.is_meta or torch.equal(weight.to(dtype), weight)]
        for name in ranks.from_rank_zero(exact):
            matrices[name].data = matrices[name].data.to(dtype)
