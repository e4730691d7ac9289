"""All of a Hugging Face folder but the weights: the config, the tokenizer and the generation settings."""

import copy
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PretrainedConfig
from transformers.dynamic_module_utils import custom_object_save

from llmft.console import muted
from llmft.model.adapter import adapter_of
from llmft.model.language_model import LanguageModel


def write_model_files(model: LanguageModel, folder: Path, dtype: torch.dtype, stop_token_ids: Collection[int]) -> None:
    inner = model.model
    config: Any = copy.deepcopy(inner.config)
    config.architectures = [type(inner).__name__]
    folder.mkdir(parents=True, exist_ok=True)
    with muted("transformers"):
        if type(inner).__module__.startswith("transformers_modules."):
            custom_object_save(inner, folder, config=config)
        write_config(config, folder, dtype)
        if (adapter := adapter_of(inner)) is not None:
            dataclasses.replace(adapter.config, inference_mode=True).save_pretrained(str(folder))
        if model.tokenizer is not None:
            model.tokenizer.save_pretrained(folder)
    if (generation := getattr(inner, "generation_config", None)) is not None:
        # Not save_pretrained, which refuses settings that transformers loads, such as a temperature without sampling.
        _with_stop_tokens(generation, stop_token_ids).to_json_file(folder / "generation_config.json")


def write_config(config: PretrainedConfig, folder: Path, dtype: torch.dtype) -> None:
    config.dtype = config.get_text_config().dtype = dtype
    config.save_pretrained(folder)


def _with_stop_tokens(generation: GenerationConfig, stop_token_ids: Collection[int]) -> GenerationConfig:
    generation = copy.deepcopy(generation)
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else list(known or [])
    if added := sorted(set(stop_token_ids) - set(known)):
        generation.eos_token_id = known + added
    return generation
