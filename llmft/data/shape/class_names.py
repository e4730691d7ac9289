"""Refuses classes, found in the data and not listed, that may well mean something else."""

import re
from collections.abc import Collection

from llmft.data.read.values import shown
from llmft.runtime import ConfigError

# As spreadsheets, R, SQL and pandas write a missing value.
_MISSING = re.compile(r"#n/a|#(value|ref|div/0)!|n/?a|<na>|null", re.IGNORECASE)
_AMOUNT = re.compile(r"-?[$€£¥]\s?-?[\d.,]+|-?[\d.,]+\s?[%$€£¥]")
_SEPARATOR = re.compile(r"\s*[,;|]\s*")


def require_plain_classes(names: Collection[str], may_be_lists: Collection[str]) -> None:
    """`may_be_lists` stand as text where several classes are expected."""
    spellings: dict[str, str] = {}
    # Hugging Face datasets count their classes from 0, and give -1 to a row that has none.
    counts_from_zero = "0" in names and "-2" not in names
    for name in sorted(names):
        parts = _SEPARATOR.split(name)
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise _doubt(f"labels {shown(other)} and {shown(name)} differ only in case; spell them alike")
        if _MISSING.fullmatch(name) or (name == "-1" and counts_from_zero):
            raise _doubt(f"label {shown(name)} may mean that a row has none; remove those rows")
        if parts[1:] and (name in may_be_lists or any(part in names for part in parts)):
            raise _doubt(f"label {shown(name)} may be several classes; write {shown(parts)}")
    if names and all(map(_AMOUNT.fullmatch, names)):
        raise _doubt(f"labels, such as {shown(min(names))}, may be numbers to predict; write those without a unit")


def _doubt(problem: str) -> ConfigError:
    return ConfigError(
        f"train_loader.dataset: the {problem}, or to take the classes as they are, list all in objective.labels."
    )
