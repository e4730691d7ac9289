"""The transformers model as a job starts it: with new tokens, rows that train, and an earlier adapter's weights."""

from typing import Any

from transformers import PreTrainedModel

from llmft.data.sets import Data
from llmft.data.tokenize.loading import new_tokens
from llmft.export.base_model import stored_new_tokens, stored_weights
from llmft.hardware.precision import Hardware
from llmft.model.build import build_model
from llmft.parallel import ranks
from llmft.run.start import Start
from llmft.training.blueprint import Blueprint
from llmft.training.first_weights import load_first_weights
from llmft.training.unlearned_tokens import train_unlearned_tokens


def starting_model(
    blueprint: Blueprint, hardware: Hardware, tokenizer: Any, data: Data, start: Start, maps_matrices: bool
) -> PreTrainedModel:
    """Every rank must call this."""
    config, resumed = blueprint.config, start.state
    tokens = stored_new_tokens(resumed) if resumed and "base" in resumed.state else new_tokens(tokenizer)
    source = config.model, blueprint.architecture, blueprint.kind, config.seed, tokens
    model = build_model(*source, hardware.compute_dtype, hardware.device, stored_weights(start.weights), maps_matrices)
    train_unlearned_tokens(model, blueprint.kind, data, tokenizer, start)
    with ranks.together():
        if config.first_adapter is not None and start.weights is None and ranks.rank() == 0:
            load_first_weights(model, config.first_adapter, config.model.allow_unused_weights)
    return model
