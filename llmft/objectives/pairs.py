"""`PairObjective`: a loss on the log-probabilities of a chosen and a rejected answer."""

from dataclasses import dataclass

import torch

from llmft.model.forward.predictions import Predictions
from llmft.objectives.base import Objective


@dataclass(frozen=True)
class Answers:
    """One side of a microbatch's pairs, with one value a pair."""

    logp: torch.Tensor
    reference_logp: torch.Tensor
    length: torch.Tensor

    @property
    def log_ratio(self) -> torch.Tensor:
        return self.logp - self.reference_logp


class PairObjective(Objective):
    """Override `pair_losses`."""

    answers = ("chosen", "rejected")
    needs_reference, has_dropout = True, False
    beta: float = 1
    sft_weight: float = 0
    """Of the mean cross-entropy over all the step's chosen targets, which is added to the loss."""

    def __init__(self, reference: str | None = None):
        self.reference = reference

    def pair_losses(self, chosen: Answers, rejected: Answers) -> torch.Tensor:
        raise NotImplementedError

    def rewards(self, side: Answers) -> torch.Tensor:
        """Only for the metrics."""
        return self.beta * side.log_ratio

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        known = predictions.reference_logprobs, predictions.lengths

        def sides(logprobs: torch.Tensor, pairs: slice) -> list[Answers]:
            return [Answers(logprobs[:, side], *(column[pairs, side] for column in known)) for side in (0, 1)]

        def losses_of(logprobs: torch.Tensor, pairs: slice) -> torch.Tensor:
            losses = self.pair_losses(*sides(logprobs, pairs))
            return (
                losses - self.sft_weight / predictions.mean_lengths[0] * logprobs[:, 0] if self.sft_weight else losses
            )

        if type(self).terms is PairObjective.terms:
            loss, logprobs = predictions.with_logprobs(losses_of)
        else:
            # A subclass may build its loss from any of these terms.
            loss = losses_of(logprobs := predictions.logprobs(), slice(None))
        chosen, rejected = sides(logprobs, slice(None))
        terms = {"loss": loss, **compared(self.rewards(chosen), self.rewards(rejected))}
        if self.sft_weight:
            terms |= {"_pair_loss": self.pair_losses(chosen, rejected), "_length": chosen.length}
        return terms | {"logp_chosen": chosen.logp, "logp_rejected": rejected.logp}

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's cross-entropy is the mean over all its targets, and not over each step's."""
        if not self.sft_weight:
            return {}
        return {"loss": means["_pair_loss"] - self.sft_weight * means["logp_chosen"] / means["_length"]}


def compared(chosen: torch.Tensor, rejected: torch.Tensor) -> dict[str, torch.Tensor]:
    """The metrics of each pair's rewards."""
    margins = chosen - rejected
    return {
        "reward_accuracy": margins > 0,
        "reward_margin": margins,
        "reward_chosen": chosen,
        "reward_rejected": rejected,
    }
