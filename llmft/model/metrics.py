"""Exact evaluation: sums over target tokens, divided once at the end."""

import torch
from torchmetrics import Metric


class _TargetSums(Metric):
    full_state_update = False
    loss_sum: torch.Tensor
    targets: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("loss_sum", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("targets", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, loss_sum: torch.Tensor, targets: int) -> None:
        self.loss_sum += loss_sum
        self.targets += targets


class CrossEntropy(_TargetSums):
    def compute(self) -> torch.Tensor:
        return self.loss_sum / self.targets


class TargetTokens(_TargetSums):
    def compute(self) -> torch.Tensor:
        return self.targets
