"""Makes one record of each step and each evaluation, over all ranks."""

import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from composer import Logger, State
from composer.loggers import LoggerDestination
from composer.utils import dist

from llmft.hardware.device_memory import peak_bytes
from llmft.hardware.readback import Readback
from llmft.objectives.language_model import LanguageModel
from llmft.objectives.totals import Loss, means_of, totals_of
from llmft.parallel import ranks

Record = dict[str, Any]
# The Trainer logs these a step early, and under other names than the records'.
TRAINERS_OWN = re.compile(
    r"loss/train/.*|trainer/.*|metrics/eval(/.*)?/Loss|time/(epoch|(batch|sample|token)(_in_epoch)?)"
)
_TELL_LINES_APART = ("loss", "eval_loss", "eval_set", "tokens", "target_tokens", "tokens_per_second", "world_size")


class MetricsRecorder(LoggerDestination):
    """Hands rank 0's `listeners` the records of `metrics.jsonl`. It is a logger, to hear what others log."""

    def __init__(self, listeners: Sequence[Callable[[Record], None]], labels: Mapping[str, str | None] | None = None):
        """`labels` are those of the sets, by their evaluators' own."""
        self._labels = labels or {}
        self._listeners = listeners if dist.get_global_rank() == 0 else ()
        self._logged: dict[str, Any] = {}
        self._unpublished: dict[str, Any] = {}
        self._totals: list[torch.Tensor] = []
        self._passes: list[Readback] = []

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._logged.update(metrics)
        self._unpublished |= {str(name): metrics[name] for name in metrics if not TRAINERS_OWN.fullmatch(str(name))}

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._totals = []

    def after_forward(self, state: State, logger: Logger) -> None:
        outputs: Any = state.outputs
        self._names = list(outputs["sums"])
        self._totals.append(totals_of(outputs))

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._passes.append(Readback.of_sum_over_ranks(torch.stack(self._totals).sum(0)))

    def batch_end(self, state: State, logger: Logger) -> None:
        # An optimizer such as SAM goes over the step again, at other weights.
        model = cast(LanguageModel, state.model)
        means = means_of(self._passes[0].result() / model.context_size, self._names, model.objective.derived)
        self._passes.clear()
        if "objective" in means:
            # With all that a model's own `loss` has made of it.
            means["objective"] = self._logged["loss/train/total"]
        now, before = state.timestamp, state.previous_timestamp
        assert before is not None
        tokens = now.token.value - before.token.value
        rate, *rates = (group["lr"] for group in state.optimizers[0].param_groups)
        record = {
            "step": now.batch.value,
            **means,
            "grad_norm": self._logged.get("grad_norm"),
            "lr": rate,
            **{f"lr_group{number}": own for number, own in enumerate(rates, 1)},
            "examples": now.sample.value - before.sample.value,
            "tokens": tokens,
            "tokens_per_second": round(tokens / now.batch_wct.total_seconds(), 1),
            "peak_memory_bytes": ranks.largest(peak_bytes(), within_step=True),
            "world_size": dist.get_world_size(),
        }
        self.publish(record)

    def eval_end(self, state: State, logger: Logger) -> None:
        means = cast(Loss, state.eval_metrics[str(state.dataloader_label)]["Loss"]).means
        label = {"eval_set": own} if (own := self._labels.get(str(state.dataloader_label))) else {}
        self.publish({"step": state.timestamp.batch.value, **label} | {f"eval_{name}": means[name] for name in means})

    def epoch_end(self, state: State, logger: Logger) -> None:
        """What was logged between steps gets a line of its own."""
        if any(map(_is_number, self._unpublished.values())):
            self.publish({"step": state.timestamp.batch.value})

    fit_start = fit_end = batch_checkpoint = epoch_end

    def publish(self, record: Record) -> None:
        logged, self._unpublished = self._unpublished if self._listeners else {}, {}
        for name in filter(lambda name: _is_number(logged[name]) and name not in ("lr", "grad_norm"), logged):
            number = logged[name].item() if hasattr(logged[name], "item") else logged[name]
            is_taken = name in record or name in _TELL_LINES_APART
            record[f"callback/{name}" if is_taken else name] = number if type(number) is int else float(number)
        for listener in self._listeners:
            listener(record)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (
        isinstance(value, torch.Tensor | np.ndarray | np.bool_)
        and math.prod(value.shape) == 1
        and not isinstance(value.item(), str)
    )
