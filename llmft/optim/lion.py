"""Lion (Chen et al., 2023), with the weight decay of Composer's decoupled optimizers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


class DecoupledLionW(torch.optim.Optimizer):
    """`weight_decay` is the share that a weight loses in a step at the full rate, whatever that rate is."""

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ):
        if lr <= 0 or not all(0 <= share <= 1 for share in (*betas, weight_decay)):
            raise ValueError("lr must be above 0, and betas and weight_decay from 0 to 1")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        for group in self.param_groups:
            group["initial_lr"] = group["lr"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (weight for weight in group["params"] if weight.grad is not None):
                    self._update(weight, group)
        return loss

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        if not (state := self.state[weight]):
            state["exp_avg"] = torch.zeros_like(weight)
        for_the_step, for_the_average = group["betas"]
        weight.mul_(1 - group["weight_decay"] * group["lr"] / group["initial_lr"])
        weight.sub_(state["exp_avg"].lerp(weight.grad, 1 - for_the_step).sign(), alpha=group["lr"])
        state["exp_avg"].lerp_(weight.grad, 1 - for_the_average)
