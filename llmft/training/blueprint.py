"""What a config names, resolved without weights: the architecture, the model's class and the objective."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from llmft.batches.request import room_for_an_answer
from llmft.config import Config, LoaderConfig, ModelConfig
from llmft.config.components import resolve
from llmft.data.classes import classes_of_a_head, settle_classes
from llmft.data.sets import Data, known_parts, numbers_of, read_dataset, steps_of, vocabulary_of
from llmft.data.shape.prompts import Prompts
from llmft.data.steps.dealing import BaseSteps
from llmft.data.tokenize.loading import new_tokens
from llmft.data.tokenize.other_kinds import MAKERS
from llmft.export.folder import overrides_in
from llmft.kinds import KINDS, scoring_kind, usual_kind
from llmft.model.build import prepare_model
from llmft.model.loading.architecture import SOURCE_KEY, length_limit, load_architecture, resolve_max_seq_len
from llmft.model.loading.new_tokens import add_token_rows
from llmft.model.loading.weights import empty_model
from llmft.model.lora.adapter import adapter_of, train_token_rows
from llmft.objectives.base import Objective
from llmft.objectives.choosing import build_objective
from llmft.objectives.classify import Classify
from llmft.objectives.grpo import GRPO
from llmft.objectives.language_model import OWN_CLASSES, LanguageModel
from llmft.objectives.on_policy import OnPolicy
from llmft.other_models.frozen import FrozenModel
from llmft.runtime import ConfigError, listed, muted, say
from llmft.training.freezing import freeze
from llmft.training.rollouts import GrownSteps
from llmft.training.score_head import names_in, require_same_places, with_its_head
from llmft.training.tasks import Task


class Blueprint:
    """It settles the config's `max_seq_len`, and a scoring model's head. Only if it `reads_data` are classes real."""

    def __init__(self, config: Config, reads_data: bool = True):
        self.config, self.architecture = config, load_architecture(config.model)
        self.objective = objective = build_objective(config.objective)
        self.model_class = model_class(config.model, self.architecture, bool(objective.score_names))
        self.kind = self.model_class.kind
        config.max_seq_len = resolve_max_seq_len(self.architecture, config.max_seq_len, self.kind)
        self.names_of_the_source: tuple[str, ...] = ()
        """Of its scores, if it has a head for any."""
        if self.kind.scores:
            self._settle_the_head(reads_data)
        self.keys = objective.keys()
        compares = self.keys.answers or objective.needs_reference or objective.teacher or objective.writes
        if compares and self.kind.hides_tokens:
            raise ConfigError("objective.name: it needs answers, and a masked model writes none; name another model.")
        if objective.teacher and config.share_prefix is True:
            raise ConfigError("share_prefix: a teacher reads whole sequences; set it to auto.")
        self.reference = self.teacher = None
        if objective.needs_reference and objective.reference is not None:
            self.reference = FrozenModel(config, "objective.reference", objective.reference, self.kind)
        if objective.teacher is not None:
            teacher = objective.teacher, self.kind, objective.teacher_quantization
            self.teacher = FrozenModel(config, "objective.teacher", *teacher)
        if (config.model.peft_config or {}).get("lora_dropout") and (
            objective.needs_reference or not objective.has_dropout
        ):
            say(f"model.peft_config.lora_dropout has no effect, since {config.objective.name} trains without dropout.")

    def steps_of(self, datasets: Mapping[str, Data]) -> dict[str, BaseSteps]:
        training, *evaluations = map(numbers_of, datasets.values()) if self.config.has_training_data else [None]
        for evaluation in (evaluations or [numbers_of(None)]) if training is not None else ():
            self.objective.check_numbers(training, training if evaluation is None else evaluation)  # type: ignore[arg-type]
        steps = {key: steps_of(self.config, data, key, self.architecture) for key, data in datasets.items()}
        for each in steps.values() if type(self.objective).companions is not Objective.companions else ():
            if each.batch_size == 1:
                raise ConfigError("global_train_batch_size: the objective compares a step's rows; use 2 or more.")
            # One may join a long prompt to another row's long answer.
            each.longest_companion = min(2 * each.longest, self.longest)
            each.companions = functools.partial(self.objective.companions, longest=each.longest_companion)
        if isinstance(objective := self.objective, GRPO):
            for key, data in datasets.items():
                streams = [f"{key}.dataset.streams.{each.name}" for each in getattr(data, "sources", ())]
                for place, part in zip(streams or [key], known_parts(data), strict=True):
                    questions = [objective.keys().questions[at] for at in part.entries["number"]]
                    objective.scorers.check_rows(questions, place)
        if isinstance(objective, OnPolicy) and objective.writes:
            return {key: cast(BaseSteps, GrownSteps(each, objective, self.longest)) for key, each in steps.items()}
        return steps

    @property
    def longest(self) -> int:
        return (self.config.max_seq_len or 0) * (2 if self.kind.has_encoder else 1)

    def room_after(self, prompt_length: int) -> int:
        return room_for_an_answer(prompt_length, self.config.max_seq_len or 0, self.kind.has_encoder)

    @property
    def other_models(self) -> dict[str, ModelConfig]:
        others = {"objective.reference": self.reference, "objective.teacher": self.teacher}
        return {key: other.settings for key, other in others.items() if other is not None}

    def read_tasks(self, tokenizer: Any) -> dict[str, Task]:
        """Only the model's own limit holds for them, since nothing trains on their answers."""
        limit = length_limit(self.architecture, self.kind)[0] or sys.maxsize
        sizes: Any = {
            "max_seq_len": limit,
            "vocab_size": vocabulary_of(self.architecture, tokenizer),
            "keys": Prompts(),
        }
        tasks = {}
        for key, settings in self.config.tasks().items():
            tasks[key] = Task(settings, key, MAKERS[self.kind](settings.dataset, f"{key}.dataset", tokenizer, **sizes))
            say(tasks[key].describe())
            tasks[key].summary.warn(f"{key}.dataset")
        return tasks

    def require_one_vocabulary(self, tokenizer: Any) -> None:
        for other in filter(None, [self.reference, self.teacher]):
            other.require_vocabulary(tokenizer, self.architecture.get_text_config().vocab_size)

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

    def _settle_the_head(self, reads_data: bool) -> None:
        config, objective = self.config, self.objective
        stated = overrides_in(config.first_adapter) if config.first_adapter else {}
        of_the_adapter = stated.get("id2label")
        own = names_in(of_the_adapter or self.architecture.id2label or {})
        has_head = any(name.endswith("ForSequenceClassification") for name in self.architecture.architectures or ())
        self.names_of_the_source = own if of_the_adapter or has_head else ()
        source = (
            config.model.pretrained_lora_id_or_path if of_the_adapter else config.model.pretrained_model_name_or_path
        )
        if isinstance(objective, Classify) and not config.has_training_data:
            problem = stated.get("problem_type") or self.architecture.problem_type
            objective.use(classes_of_a_head(objective.keys(), self.names_of_the_source, problem))
        elif isinstance(objective, Classify) and reads_data:
            classes = settle_classes(objective.keys(), config.train_loader.dataset)
            keeps_order = not objective.keys().labels and set(own) == set(classes.labels)
            objective.use(dataclasses.replace(classes, labels=own) if keeps_order else classes)
        elif isinstance(objective, Classify) and not (objective.keys().labels or objective.keys().is_settled):
            # transformers refuses to classify into a single class.
            objective.use(dataclasses.replace(objective.keys(), labels=own if own[1:] else ("a", "b")))
        require_same_places(own, objective.score_names, source)
        config.model = with_its_head(config.model, objective)
        self.architecture = load_architecture(config.model)


def model_class(config: ModelConfig, architecture: Any, scores: bool = False) -> type[LanguageModel]:
    name = (scoring_kind if scores else usual_kind)(architecture).name if config.name == "auto" else config.name
    chosen = resolve(name, "model.name", {name: OWN_CLASSES[kind] for name, kind in KINDS.items()}, LanguageModel)
    if chosen.kind.scores != scores:
        needed = "scores" if scores else "logits"
        raise ConfigError(f"model.name: the objective needs {needed}, which {name} does not give; set it to auto.")
    if not chosen.kind.can_build(architecture):
        possible = [kind.name for kind in OWN_CLASSES if kind.can_build(architecture) and kind.scores == scores]
        lack = "for which transformers has no class that gives scores" if scores and not possible else None
        raise ConfigError(
            f"{SOURCE_KEY if config.name == 'auto' else 'model.name'}: {config.pretrained_model_name_or_path} is of "
            f"type {architecture.model_type}, {lack or f'no {chosen.kind.words} language model'}; "
            f"{f'set model.name to {listed(possible)}' if possible else 'name another model'}."
        )
    return chosen
