"""Several sources, or one of shards, as a run's steps."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llmft.batches.sample import Sample
from llmft.config.units import Duration
from llmft.data.shards.order import ShardOrder, taken_before
from llmft.data.shards.source import Shards
from llmft.data.steps.dealing import BaseSteps
from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.summary import Summary
from llmft.runtime import ConfigError, say

# Far enough for a download to end in time, and near enough to stay within the next window of shards.
_STEPS_AHEAD = 8


@dataclass(frozen=True)
class Source:
    name: str
    data: Dataset | Shards
    count: int
    """Of its rows in an epoch. It may be more than it has, or less."""


@dataclass
class Mixture:
    key: str
    sources: Sequence[Source]

    def __len__(self) -> int:
        return sum(source.count for source in self.sources)

    @property
    def summary(self) -> Summary:
        """For shards, of the rows that have been read so far."""
        total = Summary()
        for source in self.sources:
            total.add(source.data.summary)
        return total

    @property
    def has_shards(self) -> bool:
        return any(isinstance(source.data, Shards) for source in self.sources)

    def open(self) -> None:
        """Every rank must call this, before it reads an example."""
        for source in self.sources:
            source.data.open()

    def close(self) -> None:
        for source in self.sources:
            source.data.close()

    def require_targets(self) -> None:
        """Once an epoch has been read."""
        if not self.summary.kept:
            raise ConfigError(
                f"{self.key}: no row has target tokens: {self.summary.describe()}; add rows with answers."
            )

    def fingerprint(self) -> str:
        parts = [(source.data.fingerprint(), source.count) for source in self.sources]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def describe(self) -> str:
        if len(self.sources) == 1 and self.sources[0].count == len(self.sources[0].data):
            return self.sources[0].data.describe()
        lines = [f"  {source.name}: {source.count:,} an epoch, of {source.data.describe()}" for source in self.sources]
        return "\n".join([f"{len(self):,} rows an epoch", *lines])


class MixedSteps(BaseSteps):
    """Every rank reads all of a step's rows, so that all know their lengths and see the same faults."""

    dataset: Mixture

    def __init__(self, dataset: Mixture, *arguments: Any, **options: Any):
        super().__init__(dataset, *arguments, **options)
        self._counts = [source.count for source in dataset.sources]
        self._orders = [
            ShardOrder(
                source.data.sizes if isinstance(source.data, Shards) else [len(source.data)],
                None if self.shuffle_seed is None else [self.shuffle_seed, number],
            )
            for number, source in enumerate(dataset.sources)
        ]
        self._trains, self._fetched_until = dataset.key.startswith("train_loader"), 0
        self._has_reported = False

    @property
    def longest(self) -> int:
        return max(source.data.longest for source in self.dataset.sources)

    def rows(self, step: int) -> Iterator[tuple[Dataset | Shards, int]]:
        epoch, step_in_epoch = divmod(step, self.per_epoch)
        first = step_in_epoch * self.batch_size
        before, after = (
            taken_before(min(end, len(self.dataset)), self._counts) for end in (first, first + self.batch_size)
        )
        for source, order, start, stop in zip(self.dataset.sources, self._orders, before, after, strict=True):
            for row in order.rows(epoch * source.count + start, epoch * source.count + stop):
                yield source.data, row

    def examples(self, step: int, summary: Summary | None = None) -> list[Sample]:
        """Fewer than a batch where a shard's row is dropped, and more where one is split."""
        found: list[Sample] = []
        for data, row in self.rows(step):
            found += data.examples(row, summary) if isinstance(data, Shards) else [data[row]]
        return found

    def uncovered_examples(self, step: int) -> list[Sample] | None:
        return self.examples(step, Summary()) if self.dataset.has_shards else None

    def share(self, step: int, rank: int, data_ranks: int) -> list[Sample]:
        self._fetch_ahead(step)
        examples = self.examples(step)
        if (step + 1) % self.per_epoch == 0:
            self.report()
            if not self._trains:
                self.dataset.require_targets()
        if self._trains and not examples:
            examples = self._next_usable(step)
        return self.dealt(self.accompanied(examples), rank, data_ranks)

    def planned(self, step: int) -> list[Sample]:
        self._fetch_ahead(step)
        return self.accompanied(self.examples(step, Summary()) or (self._next_usable(step) if self._trains else []))

    def first(self, count: int) -> list[Sample]:
        """From each source in turn."""
        sources = [source.data for source in self.dataset.sources]
        found: list[Sample] = []
        for row, data in itertools.product(range(count), sources):
            if row < len(data):
                found += data.examples(row, Summary()) if isinstance(data, Shards) else [data[row]]
        return found[:count]

    def report(self) -> None:
        """What could not be said at the start, since the rows had not been read."""
        for source in self.dataset.sources:
            if isinstance(source.data, Shards) and source.data.summary.read and not self._has_reported:
                say(f"{source.data.key}, so far: {source.data.summary.describe()}")
                source.data.summary.warn(source.data.key)
        self._has_reported = True

    def count_for_tokens(self, duration: Duration) -> int:
        if self.dataset.has_shards:
            raise ConfigError(
                f"{self.dataset.key}: the lengths in shards are not known before they are read, so a duration cannot "
                "be in tokens; give max_duration and the scheduler's times in ba or ep."
            )
        return super().count_for_tokens(duration)

    def tokens(self, step: int) -> int:
        return sum(map(len, self.examples(step)))

    def _fetch_ahead(self, step: int) -> None:
        end = step + _STEPS_AHEAD if self._trains else min(step + _STEPS_AHEAD, self.per_epoch)
        for later in range(self._fetched_until if step < self._fetched_until <= end else step, end):
            for data, row in self.rows(later):
                if isinstance(data, Shards):
                    data.fetch_ahead(row)
        self._fetched_until = end

    def _next_usable(self, step: int) -> list[Sample]:
        """A step needs a target to divide by, and skipping it would give the later ones other numbers."""
        for later in itertools.count(step + 1):
            if examples := self.examples(later):
                break
            if later > step + self.per_epoch:
                self.dataset.require_targets()
        return examples[:1]
