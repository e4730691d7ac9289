"""Runs the model on made-up microbatches, and reads what they take of the GPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from composer.utils import ensure_tuple
from torch import nn

from llmft.activations.checkpointing import save_memory
from llmft.batches.microbatch import Layout, Microbatch
from llmft.batches.sample import Sample
from llmft.memory.budget import Budget
from llmft.memory.footprint import Footprint
from llmft.memory.recovery import PassFailed, Recovery
from llmft.model.checks.probe import Probe
from llmft.objectives.language_model import LanguageModel
from llmft.parallel import ranks
from llmft.sharding.apply import reshard
from llmft.sharding.exchange import Exchange

TRAINING, EVALUATION, READING = "training", "evaluation", "reading"
# Whether each microbatch is the first and the last, in a step of three and a step of one.
_PLACES = ((True, False), (False, False), (False, True), (True, True))


class Trials:
    """Every rank must make the same calls. Training leaves gradients behind, as an earlier microbatch would."""

    def __init__(self, model: LanguageModel, blocks: Sequence[nn.Module], footprint: Footprint, recovery: Recovery):
        self._model, self._blocks, self._recovery = model, blocks, recovery
        self._plan, self._probe = footprint.plan, Probe(model, footprint.device, model.paths)

    def rehearse(self, kind: str, length: int) -> None:
        """Passes over one example, which show `Recovery` the collectives. Running out of memory is an error here."""
        places = _PLACES if kind == TRAINING else _PLACES[-1:]
        for exchange in dict.fromkeys(Exchange.within_step(self._plan, *place) for place in places):
            self._run(kind, self._microbatch(length, length), exchange)

    def peak(self, kind: str, budget: Budget, longest: int) -> float:
        """The most bytes that any rank needs on top of what it holds. Infinite if one runs out."""
        batch = self._microbatch(budget.tokens * self._plan.dims.context, longest)
        save_memory(self._blocks, budget)
        exchange = Exchange(keeps_weights=self._plan.keeps_gathered_weights)
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        try:
            self._recovery.attempt(lambda: self._run(kind, batch, exchange))
        except PassFailed:
            return math.inf
        if exchange.keeps_weights:
            reshard(self._model)
        return ranks.largest(torch.cuda.max_memory_allocated() - held)

    def _microbatch(self, tokens: int, longest: int) -> Microbatch:
        """The worst case: the longest examples, with every token a target."""
        answers = max(1, len(self._model.objective.answers))
        count, rest = divmod(max(tokens // answers, longest), longest)
        lengths = [longest] * count + ([rest] if rest > 1 and self._model.paths.layout is Layout.PACKED else [])
        samples = (Sample.of_answers([[self._probe.example(each)] for _ in range(answers)]) for each in lengths)
        return self._model.collate(list(samples))

    def _run(self, kind: str, batch: Microbatch, exchange: Exchange) -> None:
        self._model.train(kind == TRAINING)
        self._recovery.begin(kind, exchange)
        with torch.set_grad_enabled(kind == TRAINING):
            batch = self._probe.on_device(batch)
            outputs = self._model(batch)
            if kind == TRAINING:
                _total(self._model.loss(outputs, batch)).backward()
        self._recovery.end()


def _total(loss: Any) -> Any:
    """As Composer reads a model's loss."""
    if isinstance(loss, Mapping) and "total" in loss:
        return loss["total"]
    return sum(part.mean() for part in ensure_tuple(loss))
