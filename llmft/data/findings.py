"""Warns about data that trains, but probably not as its owner means it to."""

import enum
import hashlib
import warnings
from collections import Counter
from collections.abc import Iterable

from llmft.data.example import Example

_MANY_UNKNOWN_TOKENS = 0.01


class Finding(enum.Enum):
    SPECIAL_TOKEN = (
        "hold a special token in their text, which the model takes as that token; remove it if it is not meant so"
    )
    EMPTY_REPLY = "have an empty answer, which teaches the model to say nothing; fill them in or remove them"
    NO_STOP_TOKEN = (
        "have a reply that ends with no special token, so the model will not learn to stop there; "
        "make tokenizer.chat_template write the tokenizer's EOS after each reply"
    )


class Findings:
    def __init__(self) -> None:
        self.rows: Counter[Finding] = Counter()
        self.tokens = self.unknown_tokens = 0
        self._first_places: dict[Finding, str] = {}

    def add(self, found: Iterable[Finding], place: str) -> None:
        for finding in found:
            self.rows[finding] += 1
            self._first_places.setdefault(finding, place)

    def warn(self, key: str) -> None:
        for finding, count in self.rows.items():
            warnings.warn(
                f"{key}: {count:,} row(s), from {self._first_places[finding]} on, {finding.value}.", stacklevel=1
            )
        if self.unknown_tokens > _MANY_UNKNOWN_TOKENS * self.tokens:
            warnings.warn(
                f"{key}: {self.unknown_tokens / self.tokens:.0%} of the tokens are unknown to the tokenizer, so that "
                "text is lost; use a model whose vocabulary covers it.",
                stacklevel=1,
            )


def warn_about_overlap(training: Iterable[Example], evaluation: Iterable[Example]) -> None:
    counts = Counter(map(_digest, evaluation))
    if seen := sum(counts.pop(_digest(example), 0) for example in training):
        warnings.warn(
            f"{seen:,} evaluation example(s) are in the training data too, so the eval loss flatters the model; "
            "remove them from one of the two.",
            stacklevel=1,
        )


def _digest(example: Example) -> bytes:
    return hashlib.blake2b(example.input_ids.tobytes(), digest_size=16).digest()
