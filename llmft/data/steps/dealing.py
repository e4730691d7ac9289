"""Examples to steps: a step's examples are a pure function of the seed and the step's number."""

import abc
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmft.batches.balance import deal
from llmft.batches.sample import Sample
from llmft.config.units import Duration
from llmft.data.store.dataset import Dataset, flattened
from llmft.kinds.masked import Masking
from llmft.parallel.dims import ParallelDims


@dataclass(eq=False)
class BaseSteps(abc.ABC):
    """The order of a dataset over any number of epochs. Steps count from 0."""

    dataset: Any
    batch_size: int
    shuffle_seed: int | None = None
    drop_last: bool = False
    parity: float = math.inf
    """The model's `attention_parity`, which decides only which rank gets an example."""
    companions: Callable[[list[Sample]], list[Sample]] | None = None
    """One for each of a step's examples."""
    longest_companion: int = 0

    @property
    def per_epoch(self) -> int:
        return (math.floor if self.drop_last else math.ceil)(len(self.dataset) / self.batch_size)

    @property
    @abc.abstractmethod
    def longest(self) -> int:
        """No sequence is longer."""

    @abc.abstractmethod
    def tokens(self, step: int) -> int: ...

    @abc.abstractmethod
    def share(self, step: int, rank: int, data_ranks: int) -> list[Sample]:
        """It may be empty."""

    @abc.abstractmethod
    def planned(self, step: int) -> list[Sample]:
        """All of its examples, in their order. They are not counted as read."""

    def dealt(self, examples: list[Sample], rank: int, data_ranks: int) -> list[Sample]:
        return [examples[at] for at in deal(list(map(len, examples)), data_ranks, self.parity)[rank]]

    def accompanied(self, examples: list[Sample]) -> list[Sample]:
        if self.companions is None:
            return examples
        return [replace(one, companion=other) for one, other in zip(examples, self.companions(examples), strict=True)]

    @abc.abstractmethod
    def first(self, count: int) -> list[Sample]:
        """Up to `count` examples from the start of the data. They are not counted as read."""

    def usual_lengths(self, data_ranks: int) -> list[int]:
        """Like those of the sequences in a rank's share."""
        return [self.longest] * math.ceil(min(self.batch_size, len(self.dataset)) / data_ranks)

    def large_share(self, data_ranks: int) -> int:
        """Tokens that few steps give a rank more of, even with padding."""
        return math.ceil(min(self.batch_size, len(self.dataset)) / data_ranks) * self.longest

    def largest_share(self, data_ranks: int) -> int:
        """As far as it is known, the most tokens of any step on a rank."""
        return self.large_share(data_ranks)

    def count(self, duration: Duration) -> int:
        """How many steps it takes to reach a duration in epochs, batches or tokens."""
        if duration.unit == "tok":
            return self.count_for_tokens(duration)
        return math.ceil(duration.amount * (self.per_epoch if duration.unit == "ep" else 1))

    def count_for_tokens(self, duration: Duration) -> int:
        steps, tokens_left = 0, int(duration.amount)
        while tokens_left > 0:
            tokens_left -= self.tokens(steps)
            steps += 1
        return steps

    def uncovered_examples(self, step: int) -> list[Sample] | None:
        """A step's, if the dataset's fingerprint does not cover them. They are not counted as read."""
        return None

    def checksum(self, step: int) -> str | None:
        examples = self.uncovered_examples(step)
        return None if examples is None else hashlib.sha256(flattened(examples)[0]).hexdigest()

    def report(self) -> None:  # noqa: B027
        """Say what became of rows that were not read before the run started."""


def longest_sequence(steps: Iterable[BaseSteps]) -> int:
    """That goes through the model."""
    return max(max(each.longest, each.longest_companion) for each in steps)


class Steps(BaseSteps):
    dataset: Dataset

    def __init__(self, *arguments: Any, **options: Any):
        super().__init__(*arguments, **options)
        self.lengths = self.dataset.lengths()
        self._order, self._order_epoch = np.arange(len(self.dataset)), -1

    @property
    def longest(self) -> int:
        return self.dataset.longest

    def indices(self, step: int) -> np.ndarray:
        epoch, step_in_epoch = divmod(step, self.per_epoch)
        if self.shuffle_seed is not None and epoch != self._order_epoch:
            # Only the legacy generator is promised to give the same numbers in every NumPy release.
            self._order = np.random.RandomState([self.shuffle_seed, epoch]).permutation(len(self.dataset))
            self._order_epoch = epoch
        return self._order[step_in_epoch * self.batch_size :][: self.batch_size]

    def tokens(self, step: int) -> int:
        return int(self.lengths[self.indices(step)].sum())

    def share(self, step: int, rank: int, data_ranks: int) -> list[Sample]:
        if self.companions is not None:
            return self.dealt(self.planned(step), rank, data_ranks)
        indices = self.indices(step)
        own = deal(self.lengths[indices].tolist(), data_ranks, self.parity)[rank]
        return [self.dataset[index] for index in indices[own]]

    def planned(self, step: int) -> list[Sample]:
        return self.accompanied([self.dataset[index] for index in self.indices(step)])

    def first(self, count: int) -> list[Sample]:
        return [self.dataset[index] for index in range(min(count, len(self.dataset)))]

    def usual_lengths(self, data_ranks: int) -> list[int]:
        return [len(sequence) for example in self.share(0, 0, data_ranks) for sequence in example.sequences]

    def large_share(self, data_ranks: int) -> int:
        count, largest = math.ceil(min(self.batch_size, len(self.dataset)) / data_ranks), int(self.lengths.max())
        return min(count * largest, int(2 * count * self.lengths.mean()) + largest)

    def largest_share(self, data_ranks: int) -> int:
        return max(math.ceil(max(map(self.tokens, range(self.per_epoch))) / data_ranks), int(self.lengths.max()))


class StepLoader:
    """Yields one rank's share of each step, from `next_step` to the end of that epoch. A share may be empty."""

    def __init__(
        self,
        steps: BaseSteps,
        dims: ParallelDims,
        next_step: int = 0,
        masking: Masking | None = None,
        with_reference: Callable[[Sample], Sample] | None = None,
        answered: Callable[[list[Sample], int], list[Sample]] | None = None,
    ):
        self.steps, self.next_step, self.dims, self._masking = steps, next_step, dims, masking
        self._with_reference, self._answered = with_reference, answered

    def __len__(self) -> int:
        return self.steps.per_epoch

    def __iter__(self) -> Iterator[list[Sample]]:
        for step in range(self.next_step, (self.next_step // len(self) + 1) * len(self)):
            self.next_step = step + 1
            yield self.share(step)

    def share(self, step: int) -> list[Sample]:
        share = self.steps.share(step, self.dims.data_rank, self.dims.data_ranks)
        share = share if self._answered is None else self._answered(share, step)
        share = share if self._with_reference is None else list(map(self._with_reference, share))
        return share if self._masking is None else [self._masking.of(example, step // len(self)) for example in share]
