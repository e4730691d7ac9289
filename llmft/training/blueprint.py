"""What a config names, resolved without weights: the architecture, the model's class and the objective."""

import copy
from typing import Any

import torch
from transformers import PreTrainedModel

from llmft.config import Config, LoaderConfig, ModelConfig
from llmft.config.components import instantiate, resolve
from llmft.config.schema import SUPERVISED
from llmft.data.sets import Data, read_dataset
from llmft.data.shape.answers import ObjectiveKeys
from llmft.data.tokenize.loading import new_tokens
from llmft.kinds import KINDS, usual_kind
from llmft.model.build import prepare_model
from llmft.model.loading.architecture import SOURCE_KEY, load_architecture, resolve_max_seq_len
from llmft.model.loading.new_tokens import add_token_rows
from llmft.model.loading.weights import empty_model
from llmft.model.lora.adapter import adapter_of, train_token_rows
from llmft.objectives.base import Objective
from llmft.objectives.language_model import CausalLM, LanguageModel, MaskedLM, Seq2SeqLM
from llmft.objectives.supervised import Supervised
from llmft.runtime import ConfigError, listed, muted
from llmft.training.freezing import freeze

OBJECTIVES = {SUPERVISED: Supervised}
OWN_CLASSES = {model.kind: model for model in (CausalLM, Seq2SeqLM, MaskedLM)}


class Blueprint:
    """It settles the config's `max_seq_len`."""

    def __init__(self, config: Config):
        self.config, self.architecture = config, load_architecture(config.model)
        self.model_class = model_class(config.model, self.architecture)
        self.kind = self.model_class.kind
        config.max_seq_len = resolve_max_seq_len(self.architecture, config.max_seq_len, self.kind)
        found = resolve(config.objective.name, "objective.name", OBJECTIVES, Objective)
        self.objective: Objective = instantiate(found, "objective", config.objective.arguments)
        self.keys = ObjectiveKeys(tuple(self.objective.answers), self.objective.number)
        if self.keys.answers and self.kind.hides_tokens:
            raise ConfigError("objective.name: it needs answers, and a masked model writes none; name another model.")

    def read_dataset(self, loader: LoaderConfig, key: str, tokenizer: Any) -> Data:
        return read_dataset(self.config, loader, key, tokenizer, self.architecture, self.kind, self.keys)

    def empty_model(self, settings: ModelConfig, dtype: torch.dtype, tokenizer: Any) -> PreTrainedModel:
        """On the meta device, with its adapter and its frozen weights."""
        with muted("transformers"):
            model = empty_model(copy.deepcopy(self.architecture), self.kind, settings.trust_remote_code)
        add_token_rows(model, tokens := new_tokens(tokenizer))
        prepare_model(model, settings, self.kind, dtype, torch.device("meta"), tokens)
        if adapter_of(model) is not None:
            train_token_rows(model, list(tokens))
        freeze(model, self.config.optimizer, dtype)
        return model


def model_class(config: ModelConfig, architecture: Any) -> type[LanguageModel]:
    name = usual_kind(architecture).name if config.name == "auto" else config.name
    chosen = resolve(name, "model.name", {name: OWN_CLASSES[kind] for name, kind in KINDS.items()}, LanguageModel)
    if not chosen.kind.can_build(architecture):
        possible = [kind.name for kind in OWN_CLASSES if kind.can_build(architecture)]
        raise ConfigError(
            f"{SOURCE_KEY if config.name == 'auto' else 'model.name'}: {config.pretrained_model_name_or_path} is of "
            f"type {architecture.model_type}, no {chosen.kind.words} language model; "
            f"{f'set model.name to {listed(possible)}' if possible else 'name one that is'}."
        )
    return chosen
