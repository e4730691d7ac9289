"""Refuses classes, found in the data and not listed, that may well mean something else."""

import re
from collections.abc import Collection

from llmft.data.read.values import shown
from llmft.runtime import ConfigError

# As spreadsheets, R, SQL and pandas write a missing value.
_MISSING = {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "NA", "N/A", "n/a", "<NA>", "null", "NULL"}
_AMOUNT = re.compile(r"-?[$€£¥]\s?-?[\d.,]+|-?[\d.,]+\s?[%$€£¥]")


def require_plain_classes(names: Collection[str], may_be_lists: Collection[str]) -> None:
    """`may_be_lists` stand as text where several classes are expected."""
    spellings: dict[str, str] = {}
    # Hugging Face datasets count their classes from 0, and give -1 to a row that has none.
    counts_from_zero = "0" in names and "-2" not in names
    for name in sorted(names):
        parts = [part.strip() for part in re.split("[,;|]", name)]
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise _doubt(f"labels {shown(other)} and {shown(name)} differ only in case", "spell them alike")
        if name in _MISSING or (name == "-1" and counts_from_zero):
            raise _doubt(f"label {shown(name)} may mean that a row has none", "remove those rows")
        if parts[1:] and (name in may_be_lists or all(part in names for part in parts)):
            raise _doubt(f"label {shown(name)} may be several classes", 'write those as ["a", "b"]')
    if names and all(map(_AMOUNT.fullmatch, names)):
        raise _doubt(f"labels, such as {shown(min(names))}, may be numbers to predict", "write those without a unit")


def _doubt(problem: str, fix: str) -> ConfigError:
    return ConfigError(
        f"train_loader.dataset: the {problem}; if the classes are right as they are, list all in objective.labels, "
        f"and if not, {fix}."
    )
