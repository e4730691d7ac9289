"""Classifying a text with one label or with several, or predicting a number for it."""

import statistics
from typing import Annotated, Literal

import numpy as np
import torch
from torch import nn

from llmft.config.types import Rule
from llmft.data.shape.labels import MULTIPLE, REGRESSION, SINGLE, Classes, class_name
from llmft.model.forward.predictions import Predictions
from llmft.objectives.base import Objective
from llmft.runtime import ConfigError

_Labels = Annotated[
    list[str | int | bool], Rule("a list of different labels", lambda names: 0 < len(names) == len(set(names)))
]
_Problem = Literal["auto", "single_label_classification", "multi_label_classification", "regression"]


class Classify(Objective):
    has_dropout = False

    def __init__(self, labels: Literal["auto"] | _Labels = "auto", problem_type: _Problem = "auto"):
        if problem_type == REGRESSION and labels != "auto":
            raise ConfigError("objective.labels: a regression has none; remove the key.")
        self.use(Classes(labels=() if labels == "auto" else tuple(map(class_name, labels)), problem_type=problem_type))

    def use(self, classes: Classes) -> None:
        self._classes, self.problem_type = classes, classes.problem_type
        self.score_names = classes.labels or ("score",)

    def keys(self) -> Classes:
        return self._classes

    def check_numbers(self, training: np.ndarray, evaluation: np.ndarray) -> None:
        if self.problem_type == SINGLE and (unseen := set(evaluation) - set(training)):
            raise ConfigError(
                f"train_loader.dataset: the class {self.score_names[int(min(unseen))]} is in the evaluation data "
                "alone; add training rows of it, or remove its rows."
            )

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        scores, count = predictions.scores, len(self.score_names)
        if self.problem_type == REGRESSION:
            return {"loss": (scores[:, 0] - predictions.numbers) ** 2}
        if self.problem_type == MULTIPLE:
            wanted, given = predictions.classes, scores > 0
            losses = nn.functional.binary_cross_entropy_with_logits(scores, wanted.float(), reduction="none").mean(1)
        else:
            numbers, classes = predictions.numbers.long(), torch.arange(count, device=scores.device)
            wanted, given = numbers.unsqueeze(1) == classes, scores.argmax(1, keepdim=True) == classes
            losses = nn.functional.cross_entropy(scores, numbers, reduction="none")
        terms = {"loss": losses, "accuracy": (wanted == given).all(1)}
        if not torch.is_grad_enabled():
            for name, counts in (("_hits", wanted & given), ("_mentions", wanted.int() + given)):
                terms |= {f"{name}{number}": column for number, column in enumerate(counts.T)}
        return terms

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        """The mean F1 of the classes that are wanted or given anywhere."""
        present = [number for number in range(len(self.score_names)) if means.get(f"_mentions{number}")]
        scores = [2 * means[f"_hits{number}"] / means[f"_mentions{number}"] for number in present]
        return {"f1": statistics.fmean(scores)} if scores else {}
