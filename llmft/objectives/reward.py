"""A reward model: it learns to score the chosen answer above the rejected one (Bradley and Terry, 1952)."""

import torch
from torch.nn.functional import logsigmoid

from llmft.config.types import Margin
from llmft.data.shape.answers import ObjectiveKeys
from llmft.model.forward.predictions import Predictions
from llmft.objectives.base import Objective
from llmft.objectives.pairs import compared


class Reward(Objective):
    answers, score_names, has_dropout = ("chosen", "rejected"), ("reward",), False

    def __init__(self, center: Margin = 0):
        self.center = center

    def keys(self) -> ObjectiveKeys:
        return ObjectiveKeys(self.answers, "margin", usual_number=0)

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        chosen, rejected = predictions.scores.view(-1, 2).T
        losses = -logsigmoid(chosen - rejected - predictions.numbers) + self.center * (chosen + rejected) ** 2
        return {"loss": losses, **compared(chosen, rejected)}
