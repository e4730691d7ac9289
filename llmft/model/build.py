"""From a config to the transformers model that trains: loaded, and with its adapter if it has one."""

from collections.abc import Collection

import torch
from transformers import PretrainedConfig, PreTrainedModel

from llmft.config import ModelConfig
from llmft.config.adapter import lora_settings
from llmft.kinds import Kind, usual_kind
from llmft.model.experts.layers import use_grouped_products
from llmft.model.loading.new_tokens import NewTokens
from llmft.model.loading.towers import drop_towers, tower_names
from llmft.model.loading.weights import load_model
from llmft.model.lora.adapter import add_adapter
from llmft.model.lora.targets import require_named_modules
from llmft.parallel import ranks


def build_model(
    config: ModelConfig,
    architecture: PretrainedConfig,
    kind: Kind,
    seed: int,
    new_tokens: NewTokens,
    compute_dtype: torch.dtype,
    device: torch.device,
    stored: Collection[str] = (),
    maps_matrices: bool = False,
) -> PreTrainedModel:
    """Every rank must call this. `stored` names the weights of the checkpoint that the run goes on from.

    What trains is fp32, unless it `maps_matrices`. A frozen base needs no master copy, so is in `compute_dtype`.
    """
    dtype = torch.float32 if config.peft_config is None else compute_dtype
    model = load_model(config, architecture, kind, seed, new_tokens, dtype, maps_matrices)
    if config.peft_config is not None:
        torch.manual_seed(seed)
    with ranks.together():
        prepare_model(model, config, kind, compute_dtype, device, new_tokens, stored)
    return model


def prepare_model(
    model: PreTrainedModel,
    config: ModelConfig,
    kind: Kind,
    frozen_dtype: torch.dtype,
    device: torch.device,
    new_tokens: NewTokens | None = None,
    stored: Collection[str] = (),
) -> None:
    """All that follows loading. The model may be on the meta device."""
    # While the towers are there, which `exclude_modules` may name.
    require_named_modules(model, lora_settings(config.peft_config or {}))
    if config.pretrained and kind is usual_kind(model.config):
        drop_towers(model, stored)
    for name in tower_names(model) if config.pretrained and kind.scores else ():
        model.get_submodule(name).requires_grad_(False)
    use_grouped_products(model)
    if config.peft_config is not None:
        add_adapter(model, config, kind, frozen_dtype, device, new_tokens or {}, stored)
