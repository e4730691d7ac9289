"""Measures and clips the gradient over all shards."""

import math

import torch
from composer import Algorithm, Event, Logger, State
from composer.utils import map_collection

from llmft.hardware.readback import Readback
from llmft.parallel import ranks
from llmft.runtime import RunError, compat
from llmft.sharding.gradients import gradient_norm, gradients_of
from llmft.sharding.tensors import local_part


class GradientClipping(Algorithm):
    """Logs `grad_norm` before clipping, and stops the run before a non-finite loss or gradient reaches the weights.

    An infinite threshold only measures.
    """

    def __init__(self, clipping_threshold: float, clipping_type: str = "norm"):
        if clipping_type not in ("norm", "value"):
            raise ValueError(f'clipping_type "{clipping_type}" is not valid; use norm or value')
        if type(clipping_threshold) not in (int, float) or not clipping_threshold > 0:
            raise ValueError(f"clipping_threshold {clipping_threshold!r} is not valid; use a number above 0")
        self.clipping_type = clipping_type
        self.clipping_threshold = clipping_threshold
        self._losses: list[torch.Tensor] = []

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.BEFORE_TRAIN_BATCH, Event.AFTER_LOSS, Event.AFTER_TRAIN_BATCH)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.BEFORE_TRAIN_BATCH:
            self._losses = []
        elif event == Event.AFTER_LOSS:
            map_collection(state.loss, lambda loss: self._losses.append(loss.detach().sum()))
        else:
            self._clip(state, logger)

    @torch.no_grad()
    def _clip(self, state: State, logger: Logger) -> None:
        gradients, losses = gradients_of(state.optimizers[0]), Readback(torch.stack(self._losses))
        norm, limit = gradient_norm(gradients), self.clipping_threshold
        has_bad_loss = not all(map(math.isfinite, losses.result().tolist()))
        if ranks.largest(has_bad_loss, within_step=True) or not math.isfinite(norm):
            problem = "the loss is not finite" if math.isfinite(norm) else f"the gradient norm is {norm}"
            raise RunError(
                f"step {state.timestamp.batch.value + 1}: {problem}, so the run stops before that step's update; "
                "lower optimizer.lr, or try precision=fp32."
            )
        logger.log_metrics({"grad_norm": norm})
        if norm <= limit:
            return
        parts = list(map(local_part, gradients))
        if self.clipping_type == "norm":
            # The same guard against zero as in torch's clip_grad_norm_.
            compat.multiply_each(parts, limit / (norm + 1e-6))
        else:
            for part in parts:
                part.clamp_(-limit, limit)
