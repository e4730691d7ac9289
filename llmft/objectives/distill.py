"""Distillation: at each target the model learns a teacher's whole distribution (Agarwal et al., 2024)."""

import math
from typing import Annotated, Literal

import torch

from llmft.batches.sample import Sample
from llmft.config.types import Margin, Rule, Text, Weight
from llmft.model.forward.predictions import Predictions
from llmft.objectives.base import Objective
from llmft.objectives.supervised import cross_entropy
from llmft.runtime import ConfigError

_Mix = Annotated[float, Rule("a number from 0 to 1", lambda share: 0 <= share <= 1)]


class Distill(Objective):
    adds_up_over_tokens, has_dropout = True, False

    def __init__(
        self,
        teacher: Text | None = None,
        teacher_quantization: Literal["nf4"] | None = None,
        beta: _Mix = 0,
        temperature: Weight = 1,
        sft_weight: Margin = 0,
        on_policy: _Mix = 0,
    ):
        if teacher is None:
            raise ConfigError("objective.teacher: missing; name the model to learn from, as a hub name or a folder.")
        if on_policy:
            raise ConfigError("objective.on_policy: llmft distils on the data's own answers only; set it to 0.")
        self.teacher, self.teacher_quantization = teacher, teacher_quantization
        self.beta, self.temperature, self.sft_weight = beta, temperature, sft_weight

    def weight(self, sample: Sample) -> float:
        return sample.num_targets

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        return {"loss": predictions.summed(self.token_losses)}

    def token_losses(self, logits: torch.Tensor, labels: torch.Tensor, teachers: torch.Tensor) -> torch.Tensor:
        # Either head may have spare rows at its end.
        width = min(logits.shape[1], teachers.shape[1])
        student, teacher = ((each[:, :width] / self.temperature).log_softmax(1) for each in (logits, teachers))
        if self.beta in (0, 1):
            losses = _divergence(student, teacher) if self.beta else _divergence(teacher, student)
        else:
            mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log1p(-self.beta))
            losses = self.beta * _divergence(teacher, mixture) + (1 - self.beta) * _divergence(student, mixture)
        return losses + self.sft_weight * cross_entropy(logits, labels) if self.sft_weight else losses


def _divergence(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Kullback and Leibler's, between log-probabilities."""
    return (first.exp() * (first - second)).sum(1)
