"""`llmft eval`: a job that evaluates once and trains nothing, by the same code as one that does."""

import contextlib
import copy
import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from llmft.batches.sample import Sample
from llmft.config import Config
from llmft.config.adapter import is_adapter_folder
from llmft.config.optimizer import FROZEN
from llmft.config.types import Component
from llmft.data.steps.dealing import BaseSteps
from llmft.data.store.dataset import Dataset
from llmft.objectives.choosing import build_objective
from llmft.objectives.language_model import LanguageModel
from llmft.other_models.frozen import FrozenModel
from llmft.run.first_adapter import has_a_score_head
from llmft.runtime import ConfigError, say
from llmft.training.callbacks.progress import Progress
from llmft.training.freezing import freeze
from llmft.training.recipe import Recipe


class Evaluation(Recipe):
    def __init__(self, config: Config, folder: str, model: str | None):
        """Its lines go to `folder`."""
        config = copy.copy(config)
        vars(config).update(save_folder=folder, save_interval="never", export=None, max_duration="1ba", compile=False)
        vars(config).update(keep_best=None, early_stopping=None, monitor=None, samples=None, load_weights_only=True)
        vars(config).update(optimizer=Component("sgd", {"lr": 1e-6}), scheduler=Component("constant"))
        vars(config).update(algorithms={}, callbacks={}, loggers={})
        before = copy.copy(config)
        if model is not None:
            _replace_model(config, model)
        super().__init__(config)
        own, wanted = self.blueprint.names_of_the_source, self.blueprint.objective.score_names
        if model is not None and wanted and not own and not has_a_score_head(self.config.first_adapter):
            raise ConfigError(
                "--model: it has no head that gives scores, so a new head would be evaluated; "
                "name a reward model or a classifier, or the config that trained this one."
            )
        if model is not None and own and len(own) != len(wanted):
            raise ConfigError(
                f"--model: its head has {len(own)} score(s) and the objective {len(wanted)}, so a new head would be "
                f"evaluated; name its own config, or for a classifier set objective.labels: {json.dumps(own)}."
            )
        if self.blueprint.reference is not None and before.objective.arguments.get("reference") is None:
            base = before.model.pretrained_model_name_or_path, self.kind, before.model.quantization
            self.blueprint.reference = FrozenModel(before, "--model: the reference", *base, is_the_base=True)

    def run(self) -> None:
        with contextlib.closing(self.folder), self._until_the_end:
            trainer = self.build_trainer()
            trainer.eval()
            trainer.close()

    @functools.cached_property
    def steps(self) -> dict[str, BaseSteps]:
        """A trainer is set up for some training data. Without any, the first set stands in, or a made-up example."""
        if steps := super().steps:
            return {"train_loader": next(iter(steps.values()))} | steps
        example = Sample((self.kind.made_up(np.full(16, 3, np.int32), self.blueprint.longest),))
        return self.blueprint.steps_of({"train_loader": Dataset.of([example])})

    def build_model(self) -> LanguageModel:
        """With all but one weight frozen, so that a model needs no more memory than its weights take."""
        model = self._build_model(maps_matrices=self.config.model.peft_config is None)
        trained = [(name, weight) for name, weight in model.model.named_parameters() if weight.requires_grad]
        last = next((name for name, weight in reversed(trained) if weight.ndim == 1), None)
        if last is not None and self.config.model.peft_config is None:
            others = Component("sgd", {FROZEN: [f"^(?!.*{re.escape(last)}$)"]})
            freeze(model.model, others, self.hardware.compute_dtype, self._others.start_for_the_model.weights)
        return model

    def _progress(self) -> Progress:
        """The command prints the lines itself."""
        return Progress(self.total_steps, Console(quiet=True))

    @property
    def _widens(self) -> bool:
        return self.config.model.peft_config is None


def _replace_model(config: Config, model: str) -> None:
    own, objective, changes = config.model, build_objective(config.objective), dict[str, object]()
    # Against itself, every model would seem to have learned nothing.
    if objective.needs_reference and objective.reference is None:
        source = own.pretrained_model_name_or_path
        if config.load_path or own.pretrained_lora_id_or_path or is_adapter_folder(source) or not own.pretrained:
            raise ConfigError(
                "--model: the reference is the model as the run started, which here is not its base; "
                "name an export of that in objective.reference, such as the earlier run's hf folder."
            )
        changes["reference"] = source
    if objective.needs_first_logprobs:
        say("With --model, the loss leaves out the divergence from the run's start.")
        changes["beta"] = 0
    config.objective = Component(config.objective.name, config.objective.arguments | changes)
    unset: Any = dict.fromkeys(["revision", "pretrained_lora_id_or_path", "peft_config"])
    # A merged export has the decoded base within it.
    unset["quantization"] = own.quantization if is_adapter_folder(model) else None
    config.model = dataclasses.replace(own, pretrained_model_name_or_path=model, pretrained=True, **unset)
    config.load_path = None
    if any(Path(model).glob("tokenizer*.json")):
        config.tokenizer = dataclasses.replace(config.tokenizer, name=None)
