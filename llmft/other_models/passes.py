"""Runs a model over samples for their log-probabilities alone."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from llmft.batches.microbatch import Microbatch
from llmft.batches.sample import Sample
from llmft.hardware.host_tensors import pinned
from llmft.model.forward.predictions import Predictions
from llmft.objectives.language_model import LanguageModel
from llmft.sharding.apply import abandon_passes

Results = list[tuple[list[Sample], torch.Tensor]]
Work = Callable[[int, Callable[[Microbatch], None]], Results]
"""It is given the tokens of a microbatch, and what to call before each."""


@dataclass
class Pass:
    """Every rank must make the same calls.

    If it `trains`, it takes training's very path, with a graph that is thrown away. Compiled for inference, the blocks
    would round otherwise, and the difference would count as a reward.
    """

    model: LanguageModel
    device: torch.device
    within_budget: Callable[[Work], Results]
    max_examples: int | None
    trains: bool
    read: Callable[[Predictions], torch.Tensor] = Predictions.logprobs

    def __post_init__(self) -> None:
        self._results: Results = []

    def add(self, share: Sequence[Sample]) -> None:
        """It does not wait for the device."""
        was_training = self.model.training
        self.model.train(self.trains)
        self._results += self.within_budget(functools.partial(self._read, share))
        self.model.train(was_training)

    def take(self) -> list[tuple[Sample, list[float]]]:
        """Each sample since the last call, with its answers' log-probabilities."""
        return [
            pair for group, values in self.take_microbatches() for pair in zip(group, values.tolist(), strict=False)
        ]

    def take_microbatches(self) -> Results:
        results, self._results = self._results, []
        # FSDP is waiting for the backward passes.
        abandon_passes(self.model)
        return results

    def _read(self, share: Sequence[Sample], max_tokens: int, begin: Callable[[Microbatch], None]) -> Results:
        results = []
        for group in self.model.groups(share, max_tokens, self.max_examples):
            begin(on_host := self.model.collate(group))
            batch: Any = {
                name: value.to(self.device, non_blocking=True) if torch.is_tensor(value) else value
                for name, value in (pinned(on_host) if self.device.type == "cuda" else on_host).items()
            }
            with torch.set_grad_enabled(self.trains):
                results.append((group, self.model.read(batch, torch.no_grad()(self.read))))
        return results
