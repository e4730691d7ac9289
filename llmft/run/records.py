"""Reads a run's JSON lines, which a job may be appending to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Record = dict[str, Any]


@dataclass(frozen=True)
class Series:
    """One metric at the steps that have it, in order. A value may be NaN or infinite."""

    steps: np.ndarray
    values: np.ndarray


def read_records(content: bytes) -> tuple[list[Record], int]:
    """The lines that name a step, and how many are damaged. The last may still be on its way."""
    lines = [_parsed(line) for line in content.splitlines() if line.strip()]
    return list(filter(None, lines)), lines[: None if content.endswith(b"\n") else -1].count(None)


def read_series(content: bytes, names: Sequence[str]) -> tuple[dict[str, Series], int]:
    """Those of the metrics that have a value, and how many lines are damaged."""
    records, damaged = read_records(content)
    numeric = [each for each in records if all(isinstance(each.get(name), int | float | None) for name in names)]
    numeric.sort(key=lambda record: record["step"])
    series = {}
    for name in names:
        if points := [(record["step"], record[name]) for record in numeric if record.get(name) is not None]:
            steps, values = zip(*points, strict=True)
            series[name] = Series(np.array(steps), np.array(values, float))
    return series, damaged + len(records) - len(numeric)


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None
