"""The parts of a multimodal model that text does not pass through, and the text part's place among them."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText, PretrainedConfig, PreTrainedModel


def tower_modules(model: Any) -> set[nn.Module]:
    """Those of each submodel whose config is a part of the model's, other than the text's."""
    config = model.config
    parts = [getattr(config, key, None) for key in config.sub_configs]
    if config.is_encoder_decoder or config.get_text_config() is config:
        return set()
    others = {type(part) for part in parts} - {type(config.get_text_config())}
    towers = (part for part in model.modules() if isinstance(part, PreTrainedModel) and type(part.config) in others)
    return {module for tower in towers for module in tower.modules()}


def names_in_the_whole_model(text_model: Any, architecture: PretrainedConfig) -> dict[str, str]:
    """How the names of the layers and of the head start in `text_model`, and in the class that has the towers too."""
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(copy.deepcopy(architecture))

    def starts(model: Any) -> list[str]:
        names = {module: name for name, module in model.named_modules()}
        stack = names[model.get_input_embeddings()].rpartition(".")[0]
        return [f"{name}." for name in (stack, names.get(model.get_output_embeddings(), "lm_head"))]

    return {own: other for own, other in zip(starts(text_model), starts(whole), strict=True) if own != other}
