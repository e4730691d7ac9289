"""The model that a checkpoint's run started from: what is noted of an adapter's base, and how it is found again."""

import dataclasses
import itertools
import os
from typing import Any

import torch
from transformers import PreTrainedModel

from llmft.checkpoint.load import Checkpoint
from llmft.config import Config, ModelConfig
from llmft.kinds import CAUSAL, KINDS, Kind
from llmft.model.build import build_model
from llmft.model.loading.architecture import load_architecture
from llmft.model.loading.fingerprint import model_fingerprint
from llmft.model.loading.new_tokens import NewTokens
from llmft.model.lora.adapter import Adapter, train_token_rows
from llmft.runtime import ConfigError


def describe_base(config: Config, adapter: Adapter) -> dict[str, Any]:
    source = {"pretrained_model_name_or_path": adapter.config.base_model_name_or_path}
    return {
        "model": dataclasses.asdict(config.model) | source,
        "seed": config.seed,
        "dtype": str(adapter.frozen_dtype).removeprefix("torch."),
        "new_token_ids": list(adapter.new_tokens),
        "new_token_pieces": list(adapter.new_tokens.values()),
        "row_token_ids": adapter.row_token_ids,
    }


def stored_kind(checkpoint: Checkpoint) -> Kind:
    return KINDS[checkpoint.state.get("kind", CAUSAL.name)]


def stored_row_tokens(checkpoint: Checkpoint | None) -> list[int]:
    return [] if checkpoint is None else checkpoint.state.get("base", {}).get("row_token_ids", [])


def stored_new_tokens(checkpoint: Checkpoint) -> NewTokens:
    """An adapter's."""
    ids, pieces = checkpoint.state["base"]["new_token_ids"], checkpoint.state["base"].get("new_token_pieces", [])
    return dict(itertools.zip_longest(ids, pieces, fillvalue=[]))  # type: ignore[arg-type]


def stored_weights(checkpoint: Checkpoint | None) -> list[str]:
    """Their names within the transformers model."""
    return [] if checkpoint is None else [name.removeprefix("model.") for name in checkpoint.state["weights"]]


def find_source(checkpoint: Checkpoint, place: str | None, trust_remote_code: bool) -> ModelConfig:
    """`place` is where it is now, if it has moved."""
    origin, is_adapter = checkpoint.state.get("origin") or {}, "base" in checkpoint.state
    settings = (
        checkpoint.state["base"]["model"]
        if is_adapter
        else {
            "pretrained_model_name_or_path": origin.get("base"),
            "pretrained": origin.get("is_pretrained", True),
            "config_overrides": origin.get("settings", {}).get("model.config_overrides", {}),
        }
    )
    if (place := place or settings["pretrained_model_name_or_path"]) is None:
        raise ConfigError(f"{checkpoint} does not name the model that its run started from; name it with --base.")
    # Not the run's word for it: a checkpoint must not be able to have code run.
    config = ModelConfig(**settings | {"pretrained_model_name_or_path": place, "trust_remote_code": trust_remote_code})
    if os.path.isdir(config.pretrained_model_name_or_path) or place != settings["pretrained_model_name_or_path"]:
        config.revision = None
    fix = "name the model that the run started from with --base" + ", or add --no-merge-adapter" * is_adapter
    what = "an adapter" if is_adapter else "a model"
    try:
        load_architecture(config)
        fingerprint = model_fingerprint(config)
    except ConfigError as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(f"the base {place} brings its own code; read it, then add --trust-remote-code.") from None
        raise ConfigError(f"{checkpoint} holds {what} whose base, {place}, cannot be read; {fix}.") from None
    if fingerprint != checkpoint.state["identity"]["model"]:
        raise ConfigError(f"{checkpoint} holds {what} that was trained on other weights than {place}; {fix}.")
    return config


def rebuild_model(checkpoint: Checkpoint, source: ModelConfig) -> PreTrainedModel:
    """An adapter's, on the host, as the run had it before its first step."""
    base, host = checkpoint.state["base"], torch.device("cpu")
    kind, dtype = stored_kind(checkpoint), getattr(torch, base["dtype"])
    architecture, stored = load_architecture(source), stored_weights(checkpoint)
    model = build_model(source, architecture, kind, base["seed"], stored_new_tokens(checkpoint), dtype, host, stored)
    train_token_rows(model, stored_row_tokens(checkpoint))
    return model
