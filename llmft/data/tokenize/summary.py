"""What became of every row of a dataset, and warnings about rows that train, but probably not as they are meant to."""

import enum
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from llmft.runtime import listed

_MOST_KEYS_SHOWN, _MOST_BAD_ROWS_SHOWN = 100, 20
_MANY_UNKNOWN_TOKENS = 0.01


class Finding(enum.StrEnum):
    SPECIAL_TOKEN = (
        "hold a special token in their text, which the model takes as that token; if it is not meant so, "
        "set special_tokens: text"
    )
    EMPTY_REPLY = "have an empty answer, which teaches the model to say nothing; fill them in or remove them"


@dataclass
class Summary:
    read: int = 0
    truncated: int = 0
    split: int = 0
    held_out: int = 0
    pieces_held_out: int = 0
    """Of documents that are trained on too."""
    split_chats: int = 0
    added_tokens: int = 0
    """By those chats' sequences, beside each one's longest."""
    dropped: Counter[str] = field(default_factory=Counter)
    unused_keys: set[str] = field(default_factory=set)
    stop_token_ids: set[int] = field(default_factory=set)
    """The tokens that have ended an answer."""
    tokens: int = 0
    unknown_tokens: int = 0
    findings: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)
    """Of each finding."""
    bad_rows: dict[str, str] = field(default_factory=dict)
    """What is wrong, by the place of each row that `bad_rows: skip` has left out."""

    @property
    def kept(self) -> int:
        """In rows. A document that was split is one row, and several examples."""
        return self.read - self.dropped.total() - self.held_out

    def add(self, later: "Summary") -> None:
        self.first_places = later.first_places | self.first_places
        for name in vars(self).keys() - {"first_places"}:
            own, more = getattr(self, name), getattr(later, name)
            if isinstance(own, int):
                setattr(self, name, own + more)
            else:
                own.update(more)

    def describe(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        parts = [
            f"{self.read:,} rows read, {self.kept:,} kept, {self.truncated:,} truncated",
            f"{self.dropped.total():,} dropped" + (f" ({reasons})" if reasons else ""),
            f"{self.split:,} split into pieces" if self.split else "",
            f"{self.held_out:,} held out" if self.held_out else "",
            f"{self.pieces_held_out:,} pieces held out" if self.pieces_held_out else "",
        ]
        remarks = [
            ", ".join(filter(None, parts)),
            f"the template rewrites the history of {self.split_chats:,} chat(s), and splitting them adds "
            f"{self.added_tokens:,} tokens, which whole_chats: true does without" * bool(self.split_chats),
            f"unused keys: {listed(sorted(self.unused_keys), 'and', _MOST_KEYS_SHOWN)}" if self.unused_keys else "",
        ]
        return "; ".join(filter(None, remarks))

    def warn(self, key: str) -> None:
        messages = [
            f"{key}: {count:,} row(s), from {self.first_places[finding]} on, {finding}."
            for finding, count in self.findings.items()
        ]
        for place, problem in list(self.bad_rows.items())[:1]:
            places = listed(self.bad_rows, "and", _MOST_BAD_ROWS_SHOWN)
            messages.append(f"{key}.bad_rows: left out {places}. In {place}, {problem}")
        if self.unknown_tokens > _MANY_UNKNOWN_TOKENS * self.tokens:
            messages.append(
                f"{key}: {self.unknown_tokens / self.tokens:.0%} of the tokens are unknown to the tokenizer, so that "
                "text is lost; use a model whose vocabulary covers it."
            )
        for message in messages:
            warnings.warn(message, stacklevel=1)

    def counts(self) -> dict[str, Any]:
        """Without what names the user's files. Prepared shards hold this, so a newer key stands only if it applies."""
        usual = {name: getattr(self, name) for name in ("read", "truncated", "split", "held_out", "dropped")}
        newer = {name: getattr(self, name) for name in ("pieces_held_out", "split_chats", "added_tokens")}
        newer["unused_keys"] = sorted(self.unused_keys)
        return usual | {name: value for name, value in newer.items() if value}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(**{name: type(empty)(values[name]) for name, empty in vars(cls()).items() if name in values})
