"""Shortens a long series to a screen's worth of points, and keeps its extremes."""

from dataclasses import dataclass

import numpy as np

from llmft.run.records import Series

MOST_BUCKETS = 300


@dataclass(frozen=True)
class Buckets:
    """Groups of neighbouring steps. A short series has one step in each."""

    first: np.ndarray
    last: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def bucketed(series: Series) -> Buckets:
    """For at least one value, and only finite ones."""
    count = len(series.values)
    edges = np.linspace(0, count, min(count, MOST_BUCKETS) + 1).round().astype(int)
    starts, sizes = edges[:-1], np.diff(edges)
    return Buckets(
        first=series.steps[starts],
        last=series.steps[edges[1:] - 1],
        # Divided first, as a diverged run's sum can overflow.
        mean=np.add.reduceat(series.values / np.repeat(sizes, sizes), starts),
        low=np.minimum.reduceat(series.values, starts),
        high=np.maximum.reduceat(series.values, starts),
    )
