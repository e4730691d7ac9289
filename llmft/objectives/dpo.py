"""Direct preference optimisation (Rafailov et al., 2023), and its variants under TRL's names."""

from typing import Annotated, Literal

import torch
from torch.nn.functional import logsigmoid

from llmft.config.types import Margin, Rule, Text, Weight
from llmft.objectives.pairs import Answers, PairObjective
from llmft.runtime import ConfigError

_Smoothing = Annotated[float, Rule("a number from 0 and below 0.5", lambda share: 0 <= share < 0.5)]


class DPO(PairObjective):
    def __init__(
        self,
        beta: Weight = 0.1,
        loss: Literal["sigmoid", "hinge", "ipo", "robust", "sigmoid_norm", "apo_zero"] = "sigmoid",
        label_smoothing: _Smoothing = 0,
        sft_weight: Margin = 0,
        reference: Text | None = None,
    ):
        if label_smoothing and loss != "robust":
            raise ConfigError(f"objective.label_smoothing: the loss {loss} has none; set objective.loss=robust.")
        self.beta, self.loss, self.label_smoothing = beta, loss, label_smoothing
        self.sft_weight, self.reference = sft_weight, reference

    def pair_losses(self, chosen: Answers, rejected: Answers) -> torch.Tensor:
        gap = self.beta * (chosen.log_ratio - rejected.log_ratio)
        gap_a_token = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
        match self.loss:
            case "hinge":
                return torch.relu(1 - gap)
            case "ipo":
                return (gap_a_token - 1 / (2 * self.beta)) ** 2
            case "sigmoid_norm":
                return -logsigmoid(self.beta * gap_a_token)
            case "apo_zero":
                return torch.sigmoid(-self.rewards(chosen)) + torch.sigmoid(self.rewards(rejected))
        wrong = self.label_smoothing
        return (wrong * logsigmoid(-gap) - (1 - wrong) * logsigmoid(gap)) / (1 - 2 * wrong)
