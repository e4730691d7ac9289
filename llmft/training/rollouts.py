"""Has the model answer a step's rows, for an objective that trains on those answers."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

from llmft.batches.balance import deal
from llmft.batches.request import seed_of
from llmft.batches.sample import Sample
from llmft.config.units import Duration
from llmft.data.steps.dealing import BaseSteps
from llmft.inference.generator import Generator
from llmft.objectives.on_policy import OnPolicy
from llmft.parallel import ranks
from llmft.parallel.dims import ParallelDims
from llmft.runtime import ConfigError


@dataclasses.dataclass(frozen=True)
class Rollouts:
    objective: OnPolicy
    generator: Generator
    dims: ParallelDims
    seed: int
    room: Callable[[int], int]
    with_first_logprobs: Callable[[list[Sample], bool], list[Sample]]

    def of(self, trains: bool, share: list[Sample], step: int) -> list[Sample]:
        """Every rank must call this. In every evaluation a row has the same randomness, whichever batch it is in."""
        objective, seed = self.objective, seed_of(self.seed, trains, step if trains else 0)
        # The ranks of a context have the same share.
        share = share[ranks.rank() % self.dims.context :: self.dims.context]
        asked = [objective.requests(sample, seed, self.room) for sample in share]
        answers = iter(self.generator.answer([*itertools.chain(*asked)], objective.temperature, is_plain=True))
        with ranks.together():
            share = [
                objective.answered(sample, own, [next(answers) for _ in own], self.generator.stop_tokens)
                for sample, own in zip(share, asked, strict=True)
            ]
        # Only now is it known how much work each one is.
        step_samples = [*itertools.chain(*ranks.gather(share))]
        sizes = [len(objective.to_compute(sample)) for sample in step_samples]
        share = [step_samples[at] for at in deal(sizes, self.dims.data_ranks, math.inf)[self.dims.data_rank]]
        return self.with_first_logprobs(share, trains) if objective.needs_first_logprobs else share


class GrownSteps:
    """Steps as they are, but with the sizes that they may have once the model has answered."""

    def __init__(self, steps: BaseSteps, objective: OnPolicy, room: int):
        self._steps, self._objective, self._room = steps, objective, room

    def __getattr__(self, name: str) -> Any:
        return getattr(self._steps, name)

    @property
    def longest(self) -> int:
        return self._grown(self._steps.longest)

    def usual_lengths(self, data_ranks: int) -> list[int]:
        return list(map(self._grown, self._steps.usual_lengths(data_ranks))) * self._objective.samples

    def large_share(self, data_ranks: int) -> int:
        return math.ceil(self._steps.batch_size / data_ranks) * self._objective.samples * self.longest

    largest_share = large_share

    def count(self, duration: Duration) -> int:
        if duration.unit == "tok":
            raise ConfigError(
                "objective: nobody knows how many tokens the model will write; give max_duration and the scheduler's "
                "times in ba or ep."
            )
        return self._steps.count(duration)

    def _grown(self, length: int) -> int:
        return min(length + self._objective.max_new_tokens, self._room)
