"""Single values of a record: keys in any case, text, and JSON that stays as it was written."""

import json
import math
from typing import Any

MAX_NESTING = 64


class RowError(Exception):
    """A row is wrong. The message gives the cause and the fix; the reader adds the place."""


class _WrittenNumber(float):
    """Remembers its digits, for where it stands in place of text: 1.50 is not 1.5."""

    def __init__(self, text: str):
        self.text = text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs) and (twice := [key for key, value in pairs if values[key] != value]):
        raise RowError(f"the key {shown(twice[0])} stands twice with different values; remove one.")
    return values


json_decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_WrittenNumber)


def require_shallow(value: Any, text: str, start: int, end: int) -> None:
    """`value` was parsed from that part of `text`."""
    if text.count("{", start, end) + text.count("[", start, end) <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise RowError(f"the JSON is nested too deeply, over {MAX_NESTING} levels; mend or remove the row.")


def plain_key(key: Any) -> str:
    return str(key).strip().casefold()


def with_plain_keys(record: Any, known: Any) -> dict[str, Any]:
    """Keys that are among `known` but for their case or spaces get that spelling."""
    renamed: dict[str, Any] = {}
    for key, value in record.items():
        name = plain_key(key) if plain_key(key) in known else key
        if renamed.get(name) is None:
            renamed[name] = value
        elif value is not None and value != renamed[name]:
            raise RowError(f"the key {shown(name)} stands in two spellings with different values; remove one.")
    return renamed


def shown(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:60]


def as_text(value: Any, name: str) -> str:
    if isinstance(value, RowError):
        raise value
    if isinstance(value, _WrittenNumber):
        return value.text
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"{name} is {shown(value)}, not text; write it as a JSON string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RowError(f"{name} holds half of a \\u surrogate pair, which is no character; remove it.") from None
    return value


def as_structure(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell or another tool's export holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json_decoder.decode(value)
    except (ValueError, RecursionError):
        raise RowError(f"{name} is {shown(value)}, which is not valid JSON; mend it, with double quotes.") from None
    if isinstance(parsed, dict | list):
        require_shallow(parsed, value, 0, len(value))
    return parsed
