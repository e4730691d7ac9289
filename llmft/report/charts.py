"""Lays out a chart of several runs. Places are in percent from its top left, so it fits any width."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmft.report.axes import Axis, step_axis, value_axis
from llmft.report.buckets import bucketed
from llmft.report.metrics import Metric, written
from llmft.report.run import Run
from llmft.run.records import Series

_MOST_DOTS = 40
# Leaves an axis room to round upwards.
_LARGEST = 1e300


@dataclass(frozen=True)
class Curve:
    run: int
    label: str
    is_evaluation: bool
    line: str
    band: str
    """Around the lowest and highest value of each bucket, if any has several steps."""
    dots: list[tuple[float, float]]
    readings: list[tuple[float, str, str]]
    """For the pointer: a place, its steps and its value."""


@dataclass(frozen=True)
class Mark:
    run: int
    x: float
    kind: str


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    x_axis: Axis
    y_axis: Axis
    curves: list[Curve]
    marks: list[Mark]
    notes: list[str]


def build_chart(title: str, metrics: Sequence[Metric], runs: Sequence[Run]) -> Chart | None:
    """None if no run has any of the metrics, which share the first one's axis."""
    x_axis = step_axis(max(run.last_step for run in runs))
    marks = [
        Mark(index, _rough_place(x_axis, event.step), "restart" if event.resize is None else "resize")
        for index, run in enumerate(runs)
        for event in run.events()
    ]
    drawn, notes = [], []
    for metric in metrics:
        for index, run in enumerate(runs):
            if (series := run.series.get(metric.key)) is None:
                continue
            label = ", ".join([run.name] * (len(runs) > 1) + [metric.title] * (len(metrics) > 1))
            is_finite = np.isfinite(series.values)
            if len(lost := series.steps[~is_finite]):
                marks += [Mark(index, float(x), "lost") for x in np.unique(x_axis.percent(lost).round())]
                more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
                notes.append(f"{label}{': not' if label else 'Not'} finite at step {lost[0]:,}{more}.")
            if is_finite.any():
                values = series.values[is_finite].clip(-_LARGEST, _LARGEST) * metric.factor
                drawn.append((index, label, metric, Series(series.steps[is_finite], values)))
    if not drawn and not notes:
        return None
    y_axis = value_axis(np.concatenate([[], *(series.values for *_, series in drawn)]), metrics[0].from_zero)
    curves = [_curve(*parts, x_axis, y_axis) for parts in drawn]
    return Chart(title, metrics[0].unit, x_axis, y_axis, curves, list(dict.fromkeys(marks)), notes)


def _rough_place(axis: Axis, step: int) -> float:
    """Rounded, so that thousands of marks fall together."""
    return round(float(axis.percent(step)), 1)


def _curve(run: int, label: str, metric: Metric, series: Series, x_axis: Axis, y_axis: Axis) -> Curve:
    buckets = bucketed(series)
    places = x_axis.percent((buckets.first + buckets.last) / 2).round(2).tolist()

    def points(values: np.ndarray) -> list[tuple[float, float]]:
        return list(zip(places, (100 - y_axis.percent(values)).round(1).tolist(), strict=True))

    readings = []
    for place, first, last, mean, low, high in zip(
        places, buckets.first, buckets.last, buckets.mean, buckets.low, buckets.high, strict=True
    ):
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        spread = f" ({written(low)} to {written(high)})" if low < high else ""
        readings.append((place, steps, written(mean) + spread))
    line, has_band = points(buckets.mean), (buckets.low < buckets.high).any()
    band = points(buckets.high) + points(buckets.low)[::-1] if has_band else []
    dots = line if len(line) <= (_MOST_DOTS if metric.is_evaluation else 1) else []
    return Curve(run, label, metric.is_evaluation, _joined(line), _joined(band), dots, readings)


def _joined(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)
