"""What became of every row of a dataset."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Self

from llmft.data.findings import Findings

_COUNTS = ("read", "truncated", "split", "held_out")


@dataclass
class Account:
    read: int = 0
    truncated: int = 0
    split: int = 0
    held_out: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    findings: Findings = field(default_factory=Findings)
    stops: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The tokens that have ended a `last` reply, an `earlier` one and a `call`."""

    @property
    def kept(self) -> int:
        """In rows. A document that was split is one row, and several examples."""
        return self.read - self.dropped.total() - self.held_out

    @property
    def stop_token_ids(self) -> set[int]:
        """What ends only earlier turns is not what the model will write."""
        return self.stops["call"] | (self.stops["last"] or self.stops["earlier"])

    def add(self, later: "Account") -> None:
        self.read += later.read
        self.truncated += later.truncated
        self.split += later.split
        self.dropped += later.dropped
        self.findings.extend(later.findings)
        for kind, tokens in later.stops.items():
            self.stops[kind] |= tokens

    def describe(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        parts = [
            f"{self.read:,} rows read, {self.kept:,} kept, {self.truncated:,} truncated",
            f"{self.dropped.total():,} dropped" + (f" ({reasons})" if reasons else ""),
            f"{self.split:,} split into pieces" if self.split else "",
            f"{self.held_out:,} held out" if self.held_out else "",
        ]
        return ", ".join(filter(None, parts))

    def as_json(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in (*_COUNTS, "dropped")}
        stops = {kind: sorted(tokens) for kind, tokens in self.stops.items()}
        return counts | {"findings": self.findings.as_json(), "stops": stops}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(
            **{name: values[name] for name in _COUNTS},
            dropped=Counter(values["dropped"]),
            findings=Findings.from_json(values["findings"]),
            stops=defaultdict(set, {kind: set(tokens) for kind, tokens in values["stops"].items()}),
        )
