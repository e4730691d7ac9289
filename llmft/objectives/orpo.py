"""Odds ratio preference optimisation (Hong et al., 2024): supervised training on the chosen answers, and a contrast."""

import torch
from torch.nn.functional import logsigmoid

from llmft.config.types import Weight
from llmft.objectives.pairs import Answers, PairObjective


class ORPO(PairObjective):
    needs_reference, sft_weight = False, 1

    def __init__(self, beta: Weight = 0.1):
        self.beta = beta

    def pair_losses(self, chosen: Answers, rejected: Answers) -> torch.Tensor:
        return -self.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))

    def rewards(self, side: Answers) -> torch.Tensor:
        return self.beta * side.logp / side.length


def _log_odds(side: Answers) -> torch.Tensor:
    # An answer that has been learned by heart can have a probability of exactly 1.
    mean = (side.logp / side.length).clamp(max=-1e-9)
    return mean - torch.log(-torch.expm1(mean))
