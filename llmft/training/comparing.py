"""Gives a job the reference or the teacher that its objective asks for, each at its place in the start-up."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any, cast

import composer
import torch

from llmft.batches.microbatch import Layout
from llmft.batches.sample import Sample, TokenSequence
from llmft.checkpoint.training_state import load_weights
from llmft.config import Config
from llmft.data.steps.dealing import BaseSteps, longest_sequence
from llmft.hardware.precision import Hardware
from llmft.memory.footprint import Footprint
from llmft.memory.trials import EVALUATION, TRAINING
from llmft.objectives.language_model import LanguageModel
from llmft.objectives.on_policy import OnPolicy
from llmft.other_models.first_weights import FirstWeights
from llmft.other_models.frozen import FrozenModel, placement
from llmft.other_models.passes import Pass, Results, Work
from llmft.other_models.reference import Reference, first_checkpoint
from llmft.parallel import ranks
from llmft.parallel.dims import ParallelDims
from llmft.run.folder import RunFolder
from llmft.run.start import Start
from llmft.runtime import ConfigError, say
from llmft.sharding.journal import Journal
from llmft.training.algorithms.auto_microbatching import AutoMicrobatching
from llmft.training.blueprint import Blueprint

_TOKENS_FOR_ANOTHER = 8192


class OtherModels:
    """Every rank makes one, and makes the same calls."""

    def __init__(
        self,
        blueprint: Blueprint,
        hardware: Hardware,
        tokenizer: Any,
        folder: RunFolder,
        start: Start,
        steps: Mapping[str, BaseSteps],
        total_steps: int,
    ):
        self._config, self._hardware, self._start = blueprint.config, hardware, start
        self._teacher, self._longest = blueprint.teacher, longest_sequence(steps.values())
        self.reference, self.packing = None, blueprint.config.packing
        with ranks.together():
            blueprint.require_one_vocabulary(tokenizer)
        if blueprint.objective.needs_reference:
            other = None if _is_the_start(self._config, blueprint.objective.reference, start) else blueprint.reference
            self.reference = Reference(self._config, folder, start, steps, total_steps, other)
        self.start_for_the_model = self.reference.start_for_the_model() if self.reference else start
        if blueprint.objective.needs_first_logprobs and start.state is not None:
            first = first_checkpoint(start, "objective.beta", "set it to 0")
            self.start_for_the_model = dataclasses.replace(start, weights=first)
        self._objective = blueprint.objective
        self.with_reference = self.reference.values.given_to if self.reference else None

    def before_the_model(self) -> None:
        """Another model as the reference has the device to itself, and leaves it again."""
        if self.reference is None or self.reference.other is None or self.reference.is_whole:
            return
        self._compute_with(self.reference, self.reference.other)
        gc.collect()
        torch.cuda.empty_cache()

    def _compute_with(self, reference: Reference, other: FrozenModel) -> None:
        model = other.load(self._hardware)
        model.train_for(self._objective)
        other.fast_paths(model, self._longest, self._config.packing, share_prefix=self._config.share_prefix and "auto")
        tokens = self._config.device_train_microbatch_tokens
        tokens = _TOKENS_FOR_ANOTHER if tokens == "auto" else tokens
        forward = self._pass(model, lambda work: work(tokens, lambda batch: None), trains=False)
        reference.compute(other.plan.dims, lambda key: forward)

    def teachers_footprint(self) -> Footprint | None:
        if self._teacher is None:
            return None
        where = placement(self._hardware)
        return self._teacher.footprint(where.pop("compute_dtype"), self._hardware.device, self._longest, **where)

    def load_teacher(self, journal: Journal) -> None:
        """Before the model's checks. The two read the same microbatches, so only both can be packed."""
        if self._teacher is not None:
            self._loaded = self._teacher.load(self._hardware, journal)
            if self._teacher.fast_paths(self._loaded, self._longest, self.packing).layout is not Layout.PACKED:
                self.packing = False

    def add_teacher(self, model: LanguageModel, usual_lengths: list[int]) -> None:
        """Once the model has its fast paths."""
        if self._teacher is None:
            return
        paths = self._teacher.fast_paths(
            self._loaded,
            self._longest,
            self._config.packing if self.packing is False or model.paths.layout is Layout.PACKED else False,
            fused_loss=self._config.fused_loss,
            compile="auto" if model.paths.compiled else False,
            usual_lengths=usual_lengths,
            max_tokens=_TOKENS_FOR_ANOTHER,
        )
        if paths.layout is Layout.SINGLE and model.paths.layout is not Layout.SINGLE:
            raise ConfigError(f"objective.teacher: it takes {paths.description.partition('; ')[0]}; name another.")
        say(f"Teacher: {self._loaded.describe()}; {paths.description}")
        model.learn_from(self._loaded)

    def before_training(
        self, trainer: composer.Trainer, model: LanguageModel, dims: ParallelDims, budgets: AutoMicrobatching
    ) -> None:
        self._pass_for = functools.partial(self.budgeted_pass, budgets, trainer.state)
        if self.reference is not None and not self.reference.is_whole:
            budgets.start(trainer.state)
            self.reference.compute(dims, lambda key: self._pass_for(key == "train_loader"))
        if self._objective.needs_first_logprobs:
            self._first_weights = FirstWeights(model)
        if self.start_for_the_model is not self._start and self._start.weights is not None:
            load_weights(self._start.weights, model)
            for checkpoint in filter(None, [self.start_for_the_model.weights, self._start.weights]):
                checkpoint.storage.forget_copies()

    def with_first_logprobs(self, share: list[Sample], trains: bool) -> list[Sample]:
        """Every rank must call this."""
        temperature, found = cast(OnPolicy, self._objective).temperature, dict[TokenSequence, TokenSequence]()
        forward = dataclasses.replace(
            self._pass_for(trains), read=lambda own: own.at_temperature(temperature).token_logprobs()
        )
        with self._first_weights.in_the_model():
            forward.add(share)
            results = forward.take_microbatches()
        for group, values in (result for result in results if result[0]):
            sequences = [sequence for sample in group for sequence in sample.sequences]
            parts = values.cpu().split([sequence.num_targets for sequence in sequences])
            found |= {
                each: dataclasses.replace(each, reference=own.numpy())
                for each, own in zip(sequences, parts, strict=True)
            }
        return [
            dataclasses.replace(sample, sequences=tuple(found[each] for each in sample.sequences)) for sample in share
        ]

    def budgeted_pass(self, budgets: AutoMicrobatching, state: composer.State, trains: bool) -> Pass:
        """As in training, or else as in an evaluation."""
        within_budget = functools.partial(budgets.read, state, TRAINING if trains else EVALUATION)
        return self._pass(cast(LanguageModel, state.model), within_budget, trains)

    def _pass(self, model: LanguageModel, within_budget: Callable[[Work], Results], trains: bool) -> Pass:
        size = self._config.device_train_microbatch_size
        return Pass(model, self._hardware.device, within_budget, None if size == "auto" else size, trains)


def _is_the_start(config: Config, name: str | None, start: Start) -> bool:
    """A reference that is, is computed on the model's own path."""
    model = config.model
    changes = model.pretrained_lora_id_or_path, model.quantization, model.config_overrides, start.first_weights
    return name == model.pretrained_model_name_or_path and model.pretrained and not any(changes)
