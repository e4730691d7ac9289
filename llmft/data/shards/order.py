"""Which rows of which source each place of a run holds. It is all arithmetic, so a resume skips nothing."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

SHARDS_A_WINDOW = 8


class ShardOrder:
    """A source's rows, pass after pass. Shards are shuffled, and then the rows within each window of a few shards.

    So only those few need be on the disk, and only their order in memory.
    """

    def __init__(self, shard_sizes: Sequence[int], seed: Sequence[int] | None):
        self._sizes, self._seed = np.array(shard_sizes, np.int64), seed
        self._firsts = self._sizes.cumsum() - self._sizes
        self._total = int(self._sizes.sum())
        self._windows = functools.lru_cache(2)(self._windows_of)
        self._rows = functools.lru_cache(3)(self._rows_of)

    def rows(self, start: int, stop: int) -> Iterator[int]:
        for place in range(start, stop):
            number, within = divmod(place, self._total)
            if self._seed is None:
                yield within
            else:
                starts = self._windows(number)[1]
                window = int(np.searchsorted(starts, within, "right")) - 1
                yield int(self._rows(number, window)[within - starts[window]])

    def _windows_of(self, number: int) -> tuple[list[np.ndarray], np.ndarray]:
        shards = self._random(number).permutation(len(self._sizes))
        windows = np.array_split(shards, -(-len(shards) // SHARDS_A_WINDOW))
        return windows, np.cumsum([0, *(self._sizes[window].sum() for window in windows[:-1])])

    def _rows_of(self, number: int, window: int) -> np.ndarray:
        shards: list[int] = self._windows(number)[0][window].tolist()
        rows = np.concatenate([self._firsts[shard] + np.arange(self._sizes[shard]) for shard in shards])
        return self._random(number, window + 1).permutation(rows)

    def _random(self, *more: int) -> np.random.RandomState:
        # Only the legacy generator is promised to give the same numbers in every NumPy release.
        return np.random.RandomState([*(self._seed or ()), *more])


def taken_before(place: int, counts: Sequence[int]) -> list[int]:
    """How many of an epoch's first `place` rows come from each source. Each is spread evenly over the epoch."""
    taken = []
    for count, left in zip(counts, list(itertools.accumulate(reversed(counts)))[::-1], strict=True):
        taken.append(place * count // left)
        place -= taken[-1]
    return taken


def counts_an_epoch(sizes: Sequence[int], proportions: Sequence[float]) -> list[int]:
    """As many rows as all sources have together, and at least one of each."""
    ends = np.round(np.cumsum(proportions) / sum(proportions) * sum(sizes)).astype(np.int64)
    return [max(1, int(count)) for count in np.diff(ends, prepend=0)]
