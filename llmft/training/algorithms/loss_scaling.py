"""Scales the loss for fp16, whose range would lose small gradients."""

import math
from typing import Any

import torch
from composer import Algorithm, Event, Logger, State
from composer.utils import map_collection

from llmft.runtime.errors import Retry
from llmft.sharding.gradients import gradient_norm, gradients_of
from llmft.sharding.tensors import local_part

_STEPS_BEFORE_GROWING = 500


class LossScaling(Algorithm):
    """A step that overflows is run again at half the scale. torch's scaler would skip it, and lose its examples."""

    def __init__(self, scale: float = 2.0**16):
        self.scale = scale
        self.good_steps = 0

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.BEFORE_BACKWARD, Event.AFTER_TRAIN_BATCH)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.BEFORE_BACKWARD:
            losses: Any = state.loss
            state.loss = map_collection(losses, self._scaled_in_backward)
            return
        gradients = gradients_of(state.optimizers[0])
        # At a scale of 1 it is no fault of the scale, and the clipping stops the run.
        if self.scale > 1 and not math.isfinite(gradient_norm(gradients)):
            self.scale, self.good_steps = self.scale / 2, 0
            raise Retry
        with torch.no_grad():
            for gradient in gradients:
                local_part(gradient).div_(self.scale)
        logger.log_metrics({"loss_scale": self.scale})
        self.good_steps += 1
        if self.good_steps == _STEPS_BEFORE_GROWING:
            self.scale, self.good_steps = self.scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self.good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self.good_steps = state["scale"], state["good_steps"]

    def _scaled_in_backward(self, loss: torch.Tensor) -> torch.Tensor:
        # The logged value stays as it is. On a copy, or a part of a total would be scaled twice.
        loss = loss.clone()
        if loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * self.scale)
        return loss
