"""Simple preference optimisation (Meng et al., 2024): the reward is the mean log-probability of an answer's tokens."""

import torch
from torch.nn.functional import logsigmoid

from llmft.config.types import Margin, Weight
from llmft.objectives.pairs import Answers, PairObjective


class SimPO(PairObjective):
    needs_reference = False

    def __init__(self, beta: Weight = 2.0, margin: Margin = 0.5):
        self.beta, self.margin = beta, margin

    def pair_losses(self, chosen: Answers, rejected: Answers) -> torch.Tensor:
        return -logsigmoid(self.rewards(chosen) - self.rewards(rejected) - self.margin)

    def rewards(self, side: Answers) -> torch.Tensor:
        return self.beta * side.logp / side.length
