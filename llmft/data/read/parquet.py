"""Parquet, a batch of rows at a time."""

import datetime
import decimal
from pathlib import Path
from typing import Any

from llmft.data.read.lines import Reading, Records


def read_parquet(path: Path, reading: Reading) -> Records:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        rows = (row for batch in file.iter_batches(256) for row in _rows(batch))
        for number, row in enumerate(rows, start=1):
            yield f"{path} row {number}", {name: as_written(value) for name, value in row.items()}


def _rows(batch: Any) -> list[dict[str, Any]]:
    import pyarrow

    # Python's own types hold no nanoseconds.
    fields = [
        field.with_type(pyarrow.string()) if getattr(field.type, "unit", None) == "ns" else field
        for field in batch.schema
    ]
    return batch.cast(pyarrow.schema(fields)).to_pylist(maps_as_pydicts="strict")


def as_written(value: Any) -> Any:
    if isinstance(value, dict):
        # Parquet gives every object in a column the keys of all the others, with null.
        return {name: as_written(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [as_written(item) for item in value]
    return str(value) if isinstance(value, datetime.date | datetime.time | decimal.Decimal) else value
