"""The transformers model as a job starts it: with new tokens, rows that train, and an earlier adapter's weights."""

import copy
from pathlib import Path
from typing import Any

import tokenizers
from transformers import PreTrainedModel

from llmft.checkpoint.load import Checkpoint
from llmft.checkpoint.manifest import MODEL_FILES
from llmft.data.sets import Data
from llmft.data.tokenize.loading import new_tokens
from llmft.export.base_model import stored_new_tokens, stored_weights
from llmft.hardware.precision import Hardware
from llmft.model.build import build_model
from llmft.model.loading.new_tokens import NewTokens
from llmft.model.loading.weights import empty_model
from llmft.parallel import ranks
from llmft.run.first_adapter import rows_in
from llmft.run.start import Start
from llmft.runtime import ConfigError, muted
from llmft.training.blueprint import Blueprint
from llmft.training.first_weights import load_first_weights
from llmft.training.score_head import require_same_places, saved_names
from llmft.training.unlearned_tokens import train_unlearned_tokens


def starting_model(
    blueprint: Blueprint, hardware: Hardware, tokenizer: Any, data: Data, start: Start, maps_matrices: bool
) -> PreTrainedModel:
    """Every rank must call this."""
    config, resumed = blueprint.config, start.state
    tokens = stored_new_tokens(resumed) if resumed and "base" in resumed.state else new_tokens(tokenizer)
    if config.first_adapter is not None and resumed is None:
        with ranks.together():
            tokens = {token: [] for token in _spare_rows(blueprint, config.first_adapter)} | dict(tokens)
    if blueprint.kind.scores and start.weights is not None:
        require_same_places(saved_names(start.weights), blueprint.objective.score_names, start.weights)
    if tokens and resumed is None and start.weights is not None and "base" not in start.weights.state:
        _require_rows_for(tokens, start.weights)
    source = config.model, blueprint.architecture, blueprint.kind, config.seed, tokens
    model = build_model(
        *source, hardware.compute_dtype, hardware.device, stored_weights(resumed or start.weights), maps_matrices
    )
    train_unlearned_tokens(model, blueprint.kind, data, tokenizer, start)
    with ranks.together():
        if config.first_adapter is not None and start.weights is None and ranks.rank() == 0:
            load_first_weights(model, config.first_adapter, config.model.allow_unused_weights)
    return model


def _require_rows_for(tokens: NewTokens, checkpoint: Checkpoint) -> None:
    """Its weights replace the new rows too, and a padded embedding's spare ones would fit."""
    if (name := f"{MODEL_FILES}/tokenizer.json") in checkpoint.names():
        known = tokenizers.Tokenizer.from_file(str(checkpoint.file(name)))
        if any(known.id_to_token(token) is None for token in tokens):
            raise ConfigError(
                f"load_path: {checkpoint} has no rows for this run's new tokens; turn it into a model with "
                "`llmft export`, and name that in model.pretrained_model_name_or_path."
            )


def _spare_rows(blueprint: Blueprint, adapter: Path) -> range:
    """Those by which the adapter's model had been grown, perhaps beyond its tokenizer."""
    with muted("transformers"):
        model = empty_model(
            copy.deepcopy(blueprint.architecture), blueprint.kind, blueprint.config.model.trust_remote_code
        )
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, layer in model.named_modules() if layer in layers]
    return range(blueprint.architecture.get_text_config().vocab_size, rows_in(adapter, names))
