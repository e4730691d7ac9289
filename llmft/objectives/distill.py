"""Distillation: at each target the model learns a teacher's whole distribution (Agarwal et al., 2024)."""

import math
import zlib
from collections.abc import Callable
from typing import Annotated, Literal

import torch

from llmft.batches.request import Request, seed_of
from llmft.batches.sample import Sample
from llmft.config.types import Count, Margin, Rule, Text, Weight
from llmft.data.tokenize.prompts import before_the_last_answer
from llmft.model.forward.predictions import Predictions
from llmft.objectives.on_policy import OnPolicy
from llmft.objectives.supervised import cross_entropy
from llmft.runtime import ConfigError

_USUAL_NEW_TOKENS = 512
_Mix = Annotated[float, Rule("a number from 0 to 1", lambda share: 0 <= share <= 1)]


class Distill(OnPolicy):
    writes_in_evaluation = False

    def __init__(
        self,
        teacher: Text | None = None,
        teacher_quantization: Literal["nf4"] | None = None,
        beta: _Mix = 0,
        temperature: Weight = 1,
        sft_weight: Margin = 0,
        on_policy: _Mix = 0,
        max_new_tokens: Count | None = None,
    ):
        if teacher is None:
            raise ConfigError("objective.teacher: missing; name the model to learn from, as a hub name or a folder.")
        if max_new_tokens not in (None, _USUAL_NEW_TOKENS) and not on_policy:
            raise ConfigError("objective.max_new_tokens: the student writes nothing; set objective.on_policy above 0.")
        self.on_policy, self.writes, self.max_new_tokens = on_policy, on_policy > 0, max_new_tokens or _USUAL_NEW_TOKENS
        self.teacher, self.teacher_quantization = teacher, teacher_quantization
        self.beta, self.temperature, self.sft_weight = beta, temperature, sft_weight

    def requests(self, sample: Sample, seed: int, room: Callable[[int], int]) -> list[Request]:
        row = zlib.crc32(sample.input_ids.astype("<i4").tobytes())
        if seed_of(seed, row, 0) >= self.on_policy * 2**63:
            return []
        prompt = before_the_last_answer(sample.sequences[-1])
        return [Request(tuple(prompt), min(self.max_new_tokens, room(len(prompt))), seed_of(seed, row, 1))]

    def answered(self, sample: Sample, requests: list[Request], answers: list[list[int]], stops: list[int]) -> Sample:
        return Sample((requests[0].with_answer(answers[0]),)) if requests else sample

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
