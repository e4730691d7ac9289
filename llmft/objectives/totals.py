"""Exact means over a step or an evaluation: sums over all microbatches and ranks, divided once at the end."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torchmetrics import Metric

from llmft.runtime import ConfigError

Derived = Callable[[dict[str, float]], dict[str, float]]
_OF_EVERY_RECORD = {
    "step",
    "set",
    "grad_norm",
    "lr",
    "examples",
    "tokens",
    "target_tokens",
    "tokens_per_second",
    "peak_memory_bytes",
    "world_size",
}


def require_free_names(names: Iterable[str]) -> None:
    if taken := sorted(_OF_EVERY_RECORD.intersection(names)):
        raise ConfigError(f"objective: it logs a figure as {taken[0]}, which metrics.jsonl has already; rename it.")


def totals_of(outputs: Mapping[str, Any]) -> torch.Tensor:
    """A microbatch's weight, its count of targets, and its sums."""
    totals = torch.stack([total.double() for total in outputs["sums"].values()])
    # Padded on, since a tensor from the host would wait for the GPU.
    for count in (outputs["num_targets"], outputs["weight"]):
        totals = torch.nn.functional.pad(totals, (1, 0), value=count)
    return totals


def means_of(totals: torch.Tensor, names: Sequence[str], derived: Derived) -> dict[str, float]:
    weight, targets, *sums = totals.tolist()
    means = {name: total / weight for name, total in zip(names, sums, strict=True)} | {
        "target_tokens": int(targets),
        "_weight": weight,
    }
    figures = derived(means)
    # An objective may correct that count, as GRPO does.
    require_free_names(figures.keys() - {"target_tokens"})
    means |= figures
    return {name: mean for name, mean in means.items() if not name.startswith("_")}


class Loss(Metric):
    """An evaluator's. Computing it leaves the means of all terms in `means`."""

    full_state_update = False
    totals: torch.Tensor

    def __init__(self, derived: Derived, copies: int = 1):
        """So many ranks have each microbatch."""
        super().__init__()
        self._derived, self._copies = derived, copies
        self.add_state("totals", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, outputs: Mapping[str, Any]) -> None:
        self.totals, self._names = self.totals + totals_of(outputs), list(outputs["sums"])

    def compute(self) -> torch.Tensor:
        self.means = means_of(self.totals / self._copies, self._names, self._derived)
        return torch.tensor(self.means["loss"], dtype=torch.float64)
