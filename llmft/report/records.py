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
    try:
        table, damaged = _table(_whole_lines(content), names), 0
    except pa.ArrowInvalid:
        # Arrow reads a million lines in a second or two, but cannot skip one.
        lines = [json.dumps(record) if _is_numeric(record, names) else "" for record in _parsed_lines(content)]
        table, damaged = _table("\n".join(lines).encode(), names), lines.count("")
    series = {}
    for name in names:
        rows = table.select(["step", name]).drop_null()
        if rows.num_rows:
            steps = rows["step"].to_numpy()
            order = np.argsort(steps, kind="stable")
            series[name] = Series(steps[order], rows[name].to_numpy()[order])
    return series, damaged


def _table(content: bytes, names: Sequence[str]) -> pa.Table:
    schema = pa.schema({"step": pa.int64()} | dict.fromkeys(names, pa.float64()))
    if not content.strip():
        return schema.empty_table()
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(pa.BufferReader(content), parse_options=options)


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
