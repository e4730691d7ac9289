"""`llmft eval`: a job that evaluates once and trains nothing, by the same code as one that does."""

import contextlib
import copy
import dataclasses
import re
from pathlib import Path

from llmft.config import Config, ModelConfig
from llmft.config.optimizer import FROZEN
from llmft.config.types import Component
from llmft.objectives.choosing import build_objective
from llmft.objectives.language_model import LanguageModel
from llmft.training.recipe import Recipe


class Evaluation(Recipe):
    def __init__(self, config: Config, folder: str, model: str | None):
        """Its lines go to `folder`."""
        config = copy.copy(config)
        vars(config).update(save_folder=folder, save_interval="never", export=None, max_duration="1ba", compile=False)
        vars(config).update(keep_best=None, early_stopping=None, monitor=None, samples=None, load_weights_only=True)
        vars(config).update(optimizer=Component("sgd", {"lr": 1e-6}), scheduler=Component("constant"))
        vars(config).update(algorithms={}, callbacks={}, loggers={})
        if model is not None:
            _replace_model(config, model)
        super().__init__(config)

    def run(self) -> None:
        with contextlib.closing(self.folder), self._until_the_end:
            trainer = self.build_trainer()
            trainer.eval()
            trainer.close()

    def build_model(self) -> LanguageModel:
        """With all but one weight frozen, so that a model needs no more memory than its weights take."""
        model = self._build_model(maps_matrices=self.config.model.peft_config is None)
        trained = [(name, weight) for name, weight in model.model.named_parameters() if weight.requires_grad]
        last = next((name for name, weight in reversed(trained) if weight.ndim == 1), None)
        if last is not None and self.config.model.peft_config is None:
            self.config.optimizer.arguments[FROZEN] = [f"^(?!{re.escape(last)}$)"]
        return model

    @property
    def _widens(self) -> bool:
        return self.config.model.peft_config is None


def _replace_model(config: Config, model: str) -> None:
    own = config.model
    if build_objective(config.objective).needs_reference and config.objective.arguments.get("reference") is None:
        # Against itself, every model would seem to have learned nothing.
        reference = {"reference": own.pretrained_model_name_or_path}
        config.objective = Component(config.objective.name, config.objective.arguments | reference)
    config.model = ModelConfig(
        name=own.name, pretrained_model_name_or_path=model, trust_remote_code=own.trust_remote_code
    )
    config.load_path = None
    if any(Path(model).glob("tokenizer*.json")):
        config.tokenizer = dataclasses.replace(config.tokenizer, name=None)
