"""Before each step, runs the model on the samples' companions, for a figure that spans the whole step."""

from collections.abc import Callable
from typing import cast

from composer import Algorithm, Event, Logger, State

from llmft.objectives.language_model import LanguageModel
from llmft.other_models.passes import Pass
from llmft.parallel.dims import ParallelDims


class CompanionPass(Algorithm):
    def __init__(self, dims: ParallelDims, pass_of: Callable[[State, bool], Pass]):
        self._dims, self._pass_of = dims, pass_of

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.BATCH_START, Event.EVAL_BATCH_START)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        forward = self._pass_of(state, event == Event.BATCH_START)
        forward.add([sample.companion for sample in state.batch])
        ratios = [sum(values) - sum(sample.reference) for sample, values in forward.take()]
        total, count = self._dims.over_the_step([sum(ratios), len(ratios)])
        cast(LanguageModel, state.model).objective.before_step(total / max(count, 1))
