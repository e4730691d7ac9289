"""What became of every row of a dataset."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from llmft.data.tokenize.row_warnings import Findings
from llmft.runtime.errors import listed

_COUNTS = ("read", "truncated", "split", "held_out", "pieces_held_out", "split_chats", "added_tokens")
_MOST_KEYS_SHOWN = 100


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
    findings: Findings = field(default_factory=Findings)
    stop_token_ids: set[int] = field(default_factory=set)
    """The tokens that have ended an answer."""

    @property
    def kept(self) -> int:
        """In rows. A document that was split is one row, and several examples."""
        return self.read - self.dropped.total() - self.held_out

    def add(self, later: "Summary") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.dropped += later.dropped
        self.unused_keys |= later.unused_keys
        self.findings.extend(later.findings)
        self.stop_token_ids |= later.stop_token_ids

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

    def as_json(self) -> dict[str, Any]:
        """Prepared shards hold this, so a new key stands in it only where it is needed."""
        values = {name: getattr(self, name) for name in _COUNTS[:4]} | {"dropped": self.dropped}
        values |= {"findings": self.findings.as_json(), "stops": {"last": sorted(self.stop_token_ids)}}
        more = {name: getattr(self, name) for name in _COUNTS[4:]} | {"unused_keys": sorted(self.unused_keys)}
        return values | {name: value for name, value in more.items() if value}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        stops = values["stops"]
        return cls(
            **{name: values.get(name, 0) for name in _COUNTS},
            dropped=Counter(values["dropped"]),
            unused_keys=set(values.get("unused_keys", ())),
            findings=Findings.from_json(values["findings"]),
            # Stored shards may also list what ends a call, and what ends only `earlier` replies.
            stop_token_ids={*stops.get("call", ()), *(stops.get("last") or stops.get("earlier", ()))},
        )
