"""Examples that are all known before training starts, as flat arrays which a file can hold and every rank can map."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from llmft.batches.sample import Sample
from llmft.data.tokenize.summary import Summary

TOKEN = np.dtype("<i4")
_COUNTS = [(name, "<i4") for name in ("length", "longest", "targets")]
ENTRY = np.dtype([*_COUNTS, ("digest", "<u8"), ("continues", "?"), ("number", "<f8")])


@dataclass(frozen=True, eq=False)
class Dataset:
    tokens: np.ndarray
    """Each example's ids, followed by its labels."""
    entries: np.ndarray
    starts: np.ndarray
    summary: Summary
    known_fingerprint: str | None = None

    @classmethod
    def of(cls, examples: Iterable[Sample], summary: Summary | None = None) -> Self:
        tokens, entries = flattened(examples)
        return cls.of_arrays(np.frombuffer(tokens, TOKEN), np.frombuffer(entries, ENTRY), summary)

    @classmethod
    def of_arrays(cls, tokens: np.ndarray, entries: np.ndarray, summary: Summary | None, known: Any = None) -> Self:
        sizes = 2 * entries["length"].astype(np.int64)
        return cls(tokens, entries, sizes.cumsum() - sizes, summary or Summary(read=len(entries)), known)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Sample:
        entry, (input_ids, labels) = self.entries[index], np.array(self._both(index)).reshape(2, -1)
        return Sample.from_flat(input_ids, labels, bool(entry["continues"]), float(entry["number"]))

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    @property
    def longest(self) -> int:
        """Of its sequences."""
        return int(self.entries["longest"].max())

    def lengths(self) -> np.ndarray:
        return self.entries["length"].astype(np.int64)

    def part(self, mask: np.ndarray, summary: Summary) -> "Dataset":
        return Dataset(self.tokens, self.entries[mask], self.starts[mask], summary)

    def fingerprint(self) -> str:
        """Changes with any token or label, whether a file, the tokenizer or the template changed it."""
        return self.known_fingerprint or fingerprint_of(self.entries, map(self._both, range(len(self))))

    def open(self) -> None:
        """Nothing is left to fetch."""

    def close(self) -> None:
        """It holds nothing that another job needs."""

    def describe(self) -> str:
        return self.summary.describe()

    def token_pieces(self) -> Iterator[np.ndarray]:
        """All ids and labels in the file, a bounded number at a time."""
        return (self.tokens[start : start + 2**22] for start in range(0, len(self.tokens), 2**22))

    def _both(self, index: int) -> np.ndarray:
        return self.tokens[self.starts[index] : self.starts[index] + 2 * int(self.entries[index]["length"])]


def flattened(examples: Iterable[Sample]) -> tuple[bytes, bytes]:
    """What to append to the file of tokens, and to that of entries."""
    tokens, entries = [], []
    for example in examples:
        ids, labels = (np.asarray(part, TOKEN).tobytes() for part in (example.input_ids, example.labels))
        digest = int.from_bytes(hashlib.blake2b(ids, digest_size=8).digest())
        tokens += [ids, labels]
        counts = len(ids) // TOKEN.itemsize, example.longest, example.num_targets
        entries.append((*counts, digest, example.continues, example.number))
    return b"".join(tokens), np.array(entries, ENTRY).tobytes()


def fingerprint_of(entries: np.ndarray, tokens: Iterable[Any]) -> str:
    """Checkpoints hold this value, so its definition must stay."""
    digest = hashlib.sha256(entries["length"].astype("<i8").tobytes())
    for piece in tokens:
        digest.update(piece)
    digest.update(entries["number"].tobytes() if entries["number"].any() else b"")
    return digest.hexdigest()
