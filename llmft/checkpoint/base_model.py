"""The frozen base of an adapter's checkpoint: what is noted of it, and how it is built again."""

import dataclasses
from typing import Any

import torch
from transformers import PreTrainedModel

from llmft.checkpoint.reader import Checkpoint
from llmft.config import Config
from llmft.config.schema import ModelConfig
from llmft.data.kinds import Kind
from llmft.errors import ConfigError
from llmft.model.adapter import Adapter
from llmft.model.architecture import load_architecture
from llmft.model.build import build_model
from llmft.model.fingerprint import model_fingerprint


def describe_base(config: Config, adapter: Adapter) -> dict[str, Any]:
    source = {"pretrained_model_name_or_path": adapter.config.base_model_name_or_path}
    return {
        "model": dataclasses.asdict(config.model) | source,
        "seed": config.seed,
        "dtype": str(adapter.frozen_dtype).removeprefix("torch."),
        "new_token_ids": adapter.new_token_ids,
    }


def stored_kind(checkpoint: Checkpoint) -> Kind:
    return Kind(checkpoint.state.get("kind", Kind.CAUSAL.value))


def rebuild_model(checkpoint: Checkpoint, source: str | None, trust_remote_code: bool) -> PreTrainedModel:
    """On the host, as the run had it before its first step. `source` is where the base is now, if it has moved."""
    base = checkpoint.state["base"]
    source = source or base["model"]["pretrained_model_name_or_path"]
    # Not the run's word for it: a checkpoint must not be able to have code run.
    config = ModelConfig(
        **base["model"] | {"pretrained_model_name_or_path": source, "trust_remote_code": trust_remote_code}
    )
    fix = "name the model that the run started from with --base, or add --no-merge-adapter"
    try:
        architecture, fingerprint = load_architecture(config), model_fingerprint(config)
    except ConfigError as error:
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"the base {source} brings its own code; read it, then add --trust-remote-code."
            ) from None
        raise ConfigError(f"{checkpoint} holds only an adapter, and its base {source} cannot be read; {fix}.") from None
    if fingerprint != checkpoint.state["identity"]["model"]:
        raise ConfigError(f"{checkpoint} holds an adapter that was trained on other weights than {source}; {fix}.")
    dtype = getattr(torch, base["dtype"])
    return build_model(
        config, architecture, stored_kind(checkpoint), base["seed"], base["new_token_ids"], dtype, torch.device("cpu")
    )
