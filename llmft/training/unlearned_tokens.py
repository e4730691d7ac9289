"""Decides which tokens' rows train beside an adapter, by the data and the checkpoint that the run starts from."""

from typing import Any

import torch

from llmft.data.sets import Data, used_tokens
from llmft.export.base_model import stored_row_tokens
from llmft.kinds import CAUSAL, Kind
from llmft.model.lora.adapter import adapter_of, train_token_rows
from llmft.model.lora.token_rows import ROWS, frozen_tables, frozen_token_layers, untrained_tokens
from llmft.parallel import ranks
from llmft.run.start import Start
from llmft.runtime import listed, say


def train_unlearned_tokens(model: Any, kind: Kind, data: Data, tokenizer: Any, start: Start) -> None:
    """Every rank must call this, before sharding. A frozen model could never learn to read or to write them."""
    if (adapter := adapter_of(model)) is None:
        return
    layers, found = frozen_token_layers(model, adapter.was_tied), []
    if layers and ranks.rank() == 0 and kind is CAUSAL:
        found = untrained_tokens(layers, used_tokens(data), tokenizer.added_tokens_decoder if tokenizer else ())
    stored = stored_row_tokens(start.state or start.weights)
    named = {token for ids in dict(adapter.config.trainable_token_indices or {}).values() for token in ids}  # type: ignore[arg-type]
    found = sorted({*ranks.from_rank_zero(found), *adapter.new_tokens}) if layers or frozen_tables(model) else []
    new = [token for token in found if token not in stored and (token not in named or token in adapter.new_tokens)]
    names = listed(
        tokenizer.convert_ids_to_tokens(new) if tokenizer and new and new[-1] < len(tokenizer) else new, "and", 4
    )
    if new and start.state is not None:
        say(
            f"LoRA: the base has never learned {names}. A new run would train their rows; this one goes on as it began."
        )
    elif new:
        say(f"LoRA: the base has never learned {names}, so their rows are trained too.")
    train_token_rows(model, stored + new * (start.state is None))
    if start.weights is None or adapter.row_token_ids == stored_row_tokens(start.weights):
        return
    # `load_weights` passes over rows of other tokens than the checkpoint's.
    for name, rows in model.named_parameters():
        if name.endswith(ROWS) and (saved := start.weights.state["weights"].get(f"model.{name}")):
            start.weights.read_into({saved: (first := torch.empty(start.weights.layout(saved)[0]))})
            rows.data[: len(first)] = first
