"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on answers that are each labelled good or bad."""

import numpy as np
import torch

from llmft.batches.sample import IGNORED, Sample, TokenSequence
from llmft.config.types import Text, Weight
from llmft.data.shape.answers import ObjectiveKeys
from llmft.data.shape.labels import Verdicts
from llmft.model.forward.predictions import Predictions
from llmft.objectives.base import Objective
from llmft.runtime import ConfigError


class KTO(Objective):
    needs_reference, has_dropout = True, False

    def __init__(
        self,
        beta: Weight = 0.1,
        desirable_weight: Weight = 1,
        undesirable_weight: Weight = 1,
        reference: Text | None = None,
    ):
        self.beta, self.reference = beta, reference
        self.desirable_weight, self.undesirable_weight = desirable_weight, undesirable_weight
        self._baseline = 0.0

    def keys(self) -> ObjectiveKeys:
        return Verdicts()

    def check_numbers(self, training: np.ndarray, evaluation: np.ndarray) -> None:
        if len(set(training)) == 1:
            raise ConfigError(
                f"train_loader.dataset: every label is {str(bool(training[0])).lower()}, and KTO learns from the "
                "contrast; add rows with the other, or for good answers alone set objective.name=sft."
            )

    def companions(self, step: list[Sample], longest: int) -> list[Sample]:
        """Each prompt with the answer of the row before it."""
        return [_mismatched(row, step[number - 1], longest) for number, row in enumerate(step)]

    def before_step(self, mean_log_ratio: float) -> None:
        self._baseline = max(0, mean_log_ratio)

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        logp, is_good = predictions.logprobs()[:, 0], predictions.numbers.bool()
        log_ratio = logp - predictions.reference_logprobs[:, 0]
        gain = self.beta * (log_ratio - self._baseline)
        losses = self.desirable_weight * torch.sigmoid(-gain), self.undesirable_weight * torch.sigmoid(gain)
        terms = {"loss": torch.where(is_good, *losses), "kl": torch.full_like(logp, self._baseline)}
        for side, rows in (("chosen", is_good), ("rejected", ~is_good)):
            terms |= {f"_{side}": rows, f"_reward_{side}": rows * self.beta * log_ratio, f"_logp_{side}": rows * logp}
        return terms

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        sides = [side for side in ("chosen", "rejected") if means[f"_{side}"]]
        figures = {
            f"{name}_{side}": means[f"_{name}_{side}"] / means[f"_{side}"]
            for name in ("reward", "logp")
            for side in sides
        }
        return figures | ({"reward_margin": figures["reward_chosen"] - figures["reward_rejected"]} if sides[1:] else {})


def _mismatched(asking: Sample, answering: Sample, longest: int) -> Sample:
    prompt, answer = asking.sequences[0], answering.sequences[0]
    end, start = (1 + int((each.labels[1:] != IGNORED).argmax()) for each in (prompt, answer))
    ids = np.concatenate([prompt.input_ids[:end], answer.input_ids[start:]])
    labels = np.concatenate([np.full(end, IGNORED, answer.labels.dtype), answer.labels[start:]])
    return Sample((TokenSequence(ids[:longest], labels[:longest]),))
