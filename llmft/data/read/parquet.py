"""Parquet, a batch of rows at a time."""

import datetime
import decimal
from pathlib import Path
from typing import Any

from llmft.data.read.lines import Reading, Records
from llmft.data.read.values import RowError, as_structure

_JSON = "extension<arrow.json>"


def read_parquet(path: Path, reading: Reading) -> Records:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        with_json = [field for field in file.schema_arrow if _JSON in str(field.type)]
        rows = (row for batch in file.iter_batches(256) for row in _rows(batch))
        for number, row in enumerate(rows, start=1):
            record = {name: as_written(value) for name, value in row.items()}
            for field in with_json:
                try:
                    record[field.name] = _decoded(record[field.name], field.type, field.name)
                # As the value, it stops only a row that uses this column.
                except RowError as error:
                    record[field.name] = error
            yield f"{path} row {number}", record


def _rows(batch: Any) -> list[dict[str, Any]]:
    import pyarrow

    # Python's own types hold no nanoseconds.
    fields = [
        field.with_type(pyarrow.string()) if getattr(field.type, "unit", None) == "ns" else field
        for field in batch.schema
    ]
    return batch.cast(pyarrow.schema(fields)).to_pylist(maps_as_pydicts="strict")


def _decoded(value: Any, kind: Any, column: str) -> Any:
    """`datasets` stores values of mixed types as JSON, such as messages with differing keys."""
    if _JSON not in str(kind):
        return value
    if isinstance(value, list):
        return [_decoded(item, kind.value_type, column) for item in value]
    if isinstance(value, dict):
        is_map = hasattr(kind, "item_type")
        return {key: _decoded(value[key], kind.item_type if is_map else kind[key].type, column) for key in value}
    return as_structure(value, column)


def as_written(value: Any) -> Any:
    if isinstance(value, dict):
        # Parquet gives every object in a column the keys of all the others, with null.
        return {name: as_written(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [as_written(item) for item in value]
    return str(value) if isinstance(value, datetime.date | datetime.time | decimal.Decimal) else value
