"""Reads a run's JSON lines, which a job may be appending to."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Record = dict[str, Any]
_NO_FIGURES = ("step", "eval_set")


@dataclass(frozen=True)
class Series:
    """One metric at the steps that have it, in order. A value may be NaN or infinite."""

    steps: np.ndarray
    values: np.ndarray


def read_records(content: bytes) -> tuple[list[Record], int]:
    """The lines that name a step, and how many are damaged. The last may still be on its way."""
    lines = [_parsed(line) for line in content.splitlines() if line.strip()]
    return list(filter(None, lines)), lines[: None if content.endswith(b"\n") else -1].count(None)


def by_full_name(record: Record) -> Record:
    """With the label of its set or task before each figure."""
    if (label := record.get("eval_set")) is None:
        return record
    return {"step": record["step"]} | {f"{label}/{name}": record[name] for name in record if name not in _NO_FIGURES}


def described(evaluation: Record) -> str:
    figures = {name.removeprefix("eval_"): value for name, value in evaluation.items() if name.startswith("eval_")}
    loss = [f"loss {figures.pop('loss'):.4f}"] if "loss" in figures else []
    others = (
        f"{name.replace('_', ' ')} {'none' if value is None else format(value, '.1%' if 'accuracy' in name else '.4g')}"
        for name, value in sorted(figures.items())
        if name not in ("set", "target_tokens")
    )
    cut_off = [f"({evaluation['cut_off']:.0%} of the answers were cut off)"] if evaluation.get("cut_off") else []
    label = [str(evaluation["eval_set"])] if "eval_set" in evaluation else []
    return "eval " + "  ".join([*label, *loss, *others, *cut_off])


def read_series(content: bytes, names: Sequence[str]) -> tuple[dict[str, Series], int]:
    """Those of the metrics that have a value, with all of labelled sets and tasks, and how many lines are damaged."""
    records, damaged = read_records(content)
    labelled = (name for each in records if "eval_set" in each for name in by_full_name(each) if "/eval_" in name)
    records, names = list(map(by_full_name, records)), [*names, *dict.fromkeys(labelled)]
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
