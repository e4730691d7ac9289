"""Examples to steps: a step's examples are a pure function of the seed and the step's number."""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np

from llmft.config.duration import Duration
from llmft.data.dataset import Dataset
from llmft.data.example import Example


class Steps:
    """The order of a dataset over any number of epochs. Steps count from 0."""

    def __init__(self, dataset: Dataset, batch_size: int, *, shuffle_seed: int | None = None, drop_last: bool = False):
        self.dataset = dataset
        self.lengths = dataset.lengths()
        self.per_epoch = len(dataset) // batch_size if drop_last else math.ceil(len(dataset) / batch_size)
        self._batch_size = batch_size
        self._shuffle_seed = shuffle_seed
        self._order, self._order_epoch = np.arange(len(dataset)), -1

    def indices(self, step: int) -> np.ndarray:
        epoch, step_in_epoch = divmod(step, self.per_epoch)
        if self._shuffle_seed is not None and epoch != self._order_epoch:
            # Only the legacy generator is promised to give the same numbers in every NumPy release.
            self._order = np.random.RandomState([self._shuffle_seed, epoch]).permutation(len(self.dataset))
            self._order_epoch = epoch
        return self._order[step_in_epoch * self._batch_size :][: self._batch_size]

    def large_share(self, world_size: int) -> int:
        """Tokens that few steps give a rank more of, even with padding."""
        examples = math.ceil(min(self._batch_size, len(self.lengths)) / world_size)
        return min(examples * int(self.lengths.max()), int(2 * examples * self.lengths.mean() + self.lengths.max()))

    def count(self, duration: Duration) -> int:
        """How many steps it takes to reach a duration in epochs, batches or tokens."""
        if duration.unit != "tok":
            return math.ceil(duration.amount * (self.per_epoch if duration.unit == "ep" else 1))
        steps, tokens_left = 0, int(duration.amount)
        while tokens_left > 0:
            tokens_left -= int(self.lengths[self.indices(steps)].sum())
            steps += 1
        return steps


def balance(lengths: Sequence[int], groups: int, max_size: int | None = None) -> list[list[int]]:
    """Split the positions of `lengths` into groups of about equal sums, each with at most `max_size` members."""
    members: list[list[int]] = [[] for _ in range(groups)]
    open_groups = [(0, group) for group in range(groups)]
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        total, group = heapq.heappop(open_groups)
        members[group].append(position)
        if len(members[group]) != max_size:
            heapq.heappush(open_groups, (total + lengths[position], group))
    return members


class StepLoader:
    """Yields one rank's share of each step, from `next_step` to the end of that epoch. A share may be empty."""

    def __init__(self, steps: Steps, rank: int, world_size: int, next_step: int = 0):
        self.steps = steps
        self.next_step = next_step
        self._rank, self._world_size = rank, world_size

    def __len__(self) -> int:
        return self.steps.per_epoch

    def __iter__(self) -> Iterator[list[Example]]:
        for step in range(self.next_step, (self.next_step // len(self) + 1) * len(self)):
            self.next_step = step + 1
            yield self.share(step)

    def share(self, step: int) -> list[Example]:
        indices = self.steps.indices(step)
        positions = balance(self.steps.lengths[indices].tolist(), self._world_size)[self._rank]
        return [self.steps.dataset[index] for index in indices[positions]]
