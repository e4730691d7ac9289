"""From a config to the transformers model that trains: loaded, and with its adapter if it has one."""

from collections.abc import Sequence

import torch
from transformers import PretrainedConfig, PreTrainedModel

from llmft.config import ModelConfig
from llmft.kinds import Kind
from llmft.model.loading.weights import load_model
from llmft.model.lora.adapter import add_adapter
from llmft.parallel import ranks


def build_model(
    config: ModelConfig,
    architecture: PretrainedConfig,
    kind: Kind,
    seed: int,
    new_token_ids: Sequence[int],
    compute_dtype: torch.dtype,
    device: torch.device,
) -> PreTrainedModel:
    """Every rank must call this. What trains is fp32. A frozen base needs no master copy, so is in `compute_dtype`."""
    if config.peft_config is None:
        return load_model(config, architecture, kind, seed, new_token_ids)
    model = load_model(config, architecture, kind, seed, new_token_ids, compute_dtype)
    torch.manual_seed(seed)
    with ranks.together():
        add_adapter(model, config, kind, compute_dtype, device, new_token_ids)
    return model
