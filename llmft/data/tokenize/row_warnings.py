"""Warns about data that trains, but probably not as its owner means it to."""

import enum
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from llmft.runtime.errors import listed

_MANY_UNKNOWN_TOKENS = 0.01
_MOST_BAD_ROWS_SHOWN = 20


class Finding(enum.Enum):
    SPECIAL_TOKEN = (
        "hold a special token in their text, which the model takes as that token; if it is not meant so, "
        "set special_tokens: text"
    )
    EMPTY_REPLY = "have an empty answer, which teaches the model to say nothing; fill them in or remove them"


class Findings:
    def __init__(self) -> None:
        self.rows: Counter[Finding] = Counter()
        self.tokens = self.unknown_tokens = 0
        self.first_places: dict[Finding, str] = {}
        self.bad_rows: dict[str, str] = {}
        """What is wrong, by the place of each row that `bad_rows: skip` has left out."""

    def add(self, found: Iterable[Finding], place: str) -> None:
        for finding in found:
            self.rows[finding] += 1
            self.first_places.setdefault(finding, place)

    def extend(self, later: "Findings") -> None:
        self.rows += later.rows
        self.tokens += later.tokens
        self.unknown_tokens += later.unknown_tokens
        self.bad_rows |= later.bad_rows
        self.first_places = later.first_places | self.first_places

    def as_json(self) -> dict[str, Any]:
        rows = {finding.name: [count, self.first_places[finding]] for finding, count in self.rows.items()}
        values = {"rows": rows, "tokens": self.tokens, "unknown_tokens": self.unknown_tokens}
        return values | ({"bad_rows": self.bad_rows} if self.bad_rows else {})

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        findings = cls()
        findings.tokens, findings.unknown_tokens = values["tokens"], values["unknown_tokens"]
        findings.bad_rows = values.get("bad_rows", {})
        for name, (count, place) in values["rows"].items():
            findings.rows[Finding[name]], findings.first_places[Finding[name]] = count, place
        return findings

    def warn(self, key: str) -> None:
        if self.bad_rows:
            place, problem = next(iter(self.bad_rows.items()))
            places = listed(self.bad_rows, "and", _MOST_BAD_ROWS_SHOWN)
            warnings.warn(f"{key}.bad_rows: left out {places}. In {place}, {problem}", stacklevel=1)
        for finding, count in self.rows.items():
            warnings.warn(
                f"{key}: {count:,} row(s), from {self.first_places[finding]} on, {finding.value}.", stacklevel=1
            )
        if self.unknown_tokens > _MANY_UNKNOWN_TOKENS * self.tokens:
            warnings.warn(
                f"{key}: {self.unknown_tokens / self.tokens:.0%} of the tokens are unknown to the tokenizer, so that "
                "text is lost; use a model whose vocabulary covers it.",
                stacklevel=1,
            )


def warn_about_overlap(training: np.ndarray, evaluation: np.ndarray) -> None:
    """Both are digests of examples' ids."""
    if seen := int(np.isin(evaluation, training).sum()):
        warnings.warn(
            f"{seen:,} evaluation example(s) are in the training data too, so the eval loss flatters the model; "
            "remove them from one of the two.",
            stacklevel=1,
        )
