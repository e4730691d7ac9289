"""A model's output head, taken out of its forward pass so that it can run on target positions only."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: multiply by `scale`, then squash softly into +-`cap`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: torch.Tensor) -> torch.Tensor:
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def slope(self, logits: torch.Tensor) -> torch.Tensor | float:
        """The derivative where the transform gave `logits`."""
        return self.scale if self.cap is None else self.scale * (1 - (logits / self.cap).square())


@contextlib.contextmanager
def bypassed(head: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Collect the head's inputs, and let it see only one position of each."""
    inputs: list[torch.Tensor] = []

    def intercept(module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        inputs.append(arguments[0])
        return arguments[0][..., :1, :].detach()

    with head.register_forward_pre_hook(intercept):
        yield inputs
