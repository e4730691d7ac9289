"""Supervised training: the mean over all target tokens of a step."""

import torch
from torch import nn

from llmft.batches.sample import Sample
from llmft.model.forward.predictions import Predictions
from llmft.objectives.base import Objective


class Supervised(Objective):
    """Override `token_losses` for another loss of each token. `loss` is then still logged as the cross-entropy."""

    adds_up_over_tokens = True

    def token_losses(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """One loss for each of a chunk of target positions, from fp32 `[targets, vocabulary]` logits."""
        return cross_entropy(logits, labels)

    def weight(self, sample: Sample) -> float:
        return sample.num_targets

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        has_own, evaluates = type(self).token_losses is not Supervised.token_losses, not torch.is_grad_enabled()
        if not has_own and not evaluates:
            return {"loss": predictions.cross_entropy()}
        wanted = {"loss": cross_entropy} | ({"token_accuracy": _is_likeliest} if evaluates else {})
        wanted |= {"objective": self._own_losses} if has_own else {}
        columns = predictions.per_token(lambda *chunk: torch.stack([term(*chunk) for term in wanted.values()], 1))
        return dict(zip(wanted, columns.T, strict=True))

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": torch.tensor(means["loss"]).exp().item()} if "token_accuracy" in means else {}

    def _own_losses(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if (losses := self.token_losses(logits, labels)).shape != labels.shape:
            raise ValueError(f"token_losses gave shape {list(losses.shape)} for {len(labels)} labels; give one each.")
        return losses


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits, labels, reduction="none")


def _is_likeliest(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (logits.argmax(-1) == labels).float()
