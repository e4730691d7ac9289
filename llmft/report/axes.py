"""A chart's axes: their ranges, their round ticks, and where a value lies on them."""

import math
from dataclasses import dataclass

import numpy as np

from llmft.report.metrics import written

# How many times the median the largest value must be before the axis turns logarithmic.
_SPIKE = 20


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    def percent(self, values: np.ndarray | float) -> np.ndarray:
        """From the axis's low end."""
        scale = np.log10 if self.is_log else np.asarray
        low, high = scale(self.low), scale(self.high)
        return 100 * ((scale(np.clip(values, self.low, self.high)) - low) / (high - low))

    def labels(self) -> list[tuple[float, str]]:
        return [(round(float(self.percent(tick)), 2), written(tick, digits=7)) for tick in self.ticks]


def step_axis(last_step: int) -> Axis:
    high = max(last_step, 1)
    return Axis(0, high, list(range(0, high + 1, max(1, round(_round_interval(high / 6))))))


def value_axis(values: np.ndarray, from_zero: bool) -> Axis:
    """For finite values."""
    if not len(values):
        return Axis(0, 1, [])
    low, high = float(values.min()), float(values.max())
    if from_zero:
        low = min(low, 0)
    elif low >= 0 and high / _SPIKE > np.median(values) > 0:
        return _log_axis(float(values[values > 0].min()), high)
    if high - low <= max(1e-5 * abs(high), 1e-300):
        margin = abs(high) / 10 or 1
        low, high = low - margin * (low != 0), high + margin
    interval = _round_interval((high - low) / 5)
    ticks = [count * interval for count in range(math.floor(low / interval), math.ceil(high / interval) + 1)]
    return Axis(ticks[0], ticks[-1], ticks)


def _log_axis(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(max(low, 1e-300))), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 5))
    return Axis(10.0**first, 10.0**last, [10.0**power for power in powers], is_log=True)


def _round_interval(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
