"""Exact evaluation: sums over target tokens, divided once at the end."""

from collections.abc import Mapping
from typing import Any

import torch
from torchmetrics import Metric


class _TargetSums(Metric):
    full_state_update = False
    summed = "cross_entropy_sum"
    """Which of the model's outputs."""
    total: torch.Tensor
    targets: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("targets", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, outputs: Mapping[str, Any]) -> None:
        self.total += outputs[self.summed]
        self.targets += outputs["num_targets"]

    def compute(self) -> torch.Tensor:
        return self.total / self.targets


class CrossEntropy(_TargetSums):
    pass


class TokenAccuracy(_TargetSums):
    summed = "num_correct"


class TargetTokens(_TargetSums):
    def compute(self) -> torch.Tensor:
        return self.targets
