"""Edits a source's JSON files in their own spelling, so that whatever read them before still does."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

Values = dict[str, Any]


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Values]:
    """The file keeps its bytes unless its values change. One that is missing counts as empty."""
    text = path.read_bytes() if path.exists() else b"{}"
    yield (values := json.loads(text))
    if (edited := json.dumps(values)) != json.dumps(json.loads(text)):
        path.write_text(json.dumps(json.loads(edited), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def carry_changes(
    values: Values, before: Mapping[str, Any], after: Mapping[str, Any], ignored: Collection[str]
) -> None:
    """`before` and `after` are as transformers spells `values`, when it has read them and now."""
    for key in {**after, **before}:
        if key in ignored or key.startswith("_") or before.get(key) == after.get(key):
            continue
        if all(isinstance(each.get(key), dict) for each in (values, before, after)):
            carry_changes(values[key], before[key], after[key], ignored)
        elif key in after:
            values[key] = after[key]
        else:
            values.pop(key, None)
