"""Reads a run's JSON lines, which a job may be appending to."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

Record = dict[str, Any]


@dataclass(frozen=True)
class Series:
    """One metric at the steps that have it, in order. A value may be NaN or infinite."""

    steps: np.ndarray
    values: np.ndarray


def read_records(content: bytes) -> tuple[list[Record], int]:
    """The lines that name a step, and how many are damaged."""
    lines = list(_parsed_lines(content))
    return [record for record in lines if record is not None], lines.count(None)


def read_series(content: bytes, names: Sequence[str]) -> tuple[dict[str, Series], int]:
    """Those of the metrics that have a value, and how many lines are damaged."""
    schema = pa.schema({"step": pa.int64()} | dict.fromkeys(names, pa.float64()))
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        table, damaged = pyarrow.json.read_json(pa.BufferReader(_whole_lines(content)), parse_options=options), 0
    except pa.ArrowInvalid:
        # Arrow reads a million lines in a second or two, but cannot skip one, and some releases refuse NaN.
        lines = list(_parsed_lines(content))
        table = pa.Table.from_pylist([record for record in lines if _is_numeric(record, names)], schema)
        damaged = len(lines) - table.num_rows
    series = {}
    for name in names:
        rows = table.select(["step", name]).drop_null()
        if rows.num_rows:
            steps = rows["step"].to_numpy()
            order = np.argsort(steps, kind="stable")
            series[name] = Series(steps[order], rows[name].to_numpy()[order])
    return series, damaged


def _whole_lines(content: bytes) -> bytes:
    """Without a last line that is still being written."""
    end = content.rfind(b"\n") + 1
    return content if _parsed(content[end:]) else content[:end]


def _parsed_lines(content: bytes) -> Iterator[Record | None]:
    return (_parsed(line) for line in _whole_lines(content).splitlines() if line.strip())


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and type(record.get("step")) is int else None


def _is_numeric(record: Record | None, names: Sequence[str]) -> bool:
    return record is not None and all(record.get(name) is None or type(record[name]) in (int, float) for name in names)
