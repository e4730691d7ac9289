"""Makes one record of each step and each evaluation, over all ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from composer import Logger, State
from composer.loggers import LoggerDestination
from composer.utils import dist

from llmft.hardware.device_memory import peak_bytes
from llmft.hardware.readback import Readback
from llmft.parallel import ranks

Record = dict[str, Any]


class MetricsRecorder(LoggerDestination):
    """Hands rank 0's `listeners` the records of `metrics.jsonl`. It is a logger, to hear what the algorithms log."""

    def __init__(self, listeners: Sequence[Callable[[Record], None]]):
        self._listeners = listeners if dist.get_global_rank() == 0 else ()
        self._logged: dict[str, Any] = {}
        self._loss_sums: list[torch.Tensor] = []
        self._targets = 0
        self._passes: list[Readback] = []

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._logged.update(metrics)

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._loss_sums, self._targets = [], 0

    def after_forward(self, state: State, logger: Logger) -> None:
        outputs: Any = state.outputs
        balancing = [outputs["aux_loss"] * outputs["num_targets"]] if "aux_loss" in outputs else []
        self._loss_sums.append(torch.stack([outputs["cross_entropy_sum"], *balancing]))
        self._targets += outputs["num_targets"]

    def after_train_batch(self, state: State, logger: Logger) -> None:
        sums = torch.nn.functional.pad(torch.stack(self._loss_sums).double().sum(0), (1, 0), value=self._targets)
        self._passes.append(Readback.of_sum_over_ranks(sums))

    def batch_end(self, state: State, logger: Logger) -> None:
        # An optimizer such as SAM goes over the step again, at other weights.
        targets, total, *balancing = self._passes[0].result().tolist()
        self._passes.clear()
        now, before = state.timestamp, state.previous_timestamp
        assert before is not None
        tokens = now.token.value - before.token.value
        record = {
            "step": now.batch.value,
            "loss": total / targets,
            "grad_norm": self._logged.get("grad_norm"),
            "lr": state.optimizers[0].param_groups[0]["lr"],
            "examples": now.sample.value - before.sample.value,
            "tokens": tokens,
            "target_tokens": int(targets),
            "tokens_per_second": round(tokens / now.batch_wct.total_seconds(), 1),
            "peak_memory_bytes": ranks.largest(peak_bytes(), within_step=True),
            "world_size": dist.get_world_size(),
        }
        if balancing:
            record["aux_loss"] = balancing[0] / targets
        if getattr(state.model, "has_own_objective", False):
            record["objective"] = self._logged["loss/train/total"]
        self._publish(record)

    def eval_end(self, state: State, logger: Logger) -> None:
        values = state.eval_metric_values
        step = state.timestamp.batch.value
        self._publish(
            {
                "step": step,
                "eval_loss": float(values["CrossEntropy"]),
                "eval_perplexity": float(torch.as_tensor(values["CrossEntropy"]).exp()),
                "eval_token_accuracy": float(values["TokenAccuracy"]),
                "eval_target_tokens": int(values["TargetTokens"]),
            }
        )

    def _publish(self, record: Record) -> None:
        for listener in self._listeners:
            listener(record)
