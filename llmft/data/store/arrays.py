"""Examples as flat arrays, which a file can hold and every rank can map."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from llmft.batches.sample import Sample

ENTRY = np.dtype([("length", "<i4"), ("longest", "<i4"), ("targets", "<i4"), ("digest", "<u8"), ("continues", "?")])
TOKEN = np.dtype("<i4")
TOKENS, ENTRIES = "tokens.bin", "entries.bin"


@dataclass(frozen=True, eq=False)
class StoredSamples(Sequence[Sample]):
    tokens: np.ndarray
    """Each example's ids, followed by its labels."""
    entries: np.ndarray
    starts: np.ndarray
    known_fingerprint: str | None = None

    @classmethod
    def of(cls, examples: Iterable[Sample]) -> Self:
        tokens, entries = flattened(examples)
        return cls._from_arrays(np.frombuffer(tokens, TOKEN), np.frombuffer(entries, ENTRY))

    @classmethod
    def open(cls, folder: Path, fingerprint: str) -> Self:
        entries = np.fromfile(folder / ENTRIES, ENTRY)
        tokens = np.memmap(folder / TOKENS, TOKEN, "r") if len(entries) else np.empty(0, TOKEN)
        return cls._from_arrays(tokens, entries, fingerprint)

    @classmethod
    def _from_arrays(cls, tokens: np.ndarray, entries: np.ndarray, fingerprint: str | None = None) -> Self:
        sizes = 2 * entries["length"].astype(np.int64)
        return cls(tokens, entries, sizes.cumsum() - sizes, fingerprint)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        """A slice or a mask gives a part that shares the tokens."""
        if not isinstance(index, int | np.integer):
            return StoredSamples(self.tokens, self.entries[index], self.starts[index])
        entry = self.entries[index]
        input_ids, labels = np.array(self._both(index)).reshape(2, -1)
        return Sample.from_flat(input_ids, labels, bool(entry["continues"]))

    def fingerprint(self) -> str:
        return self.known_fingerprint or fingerprint_of(self.entries, map(self._both, range(len(self))))

    def token_pieces(self) -> Iterator[np.ndarray]:
        """All ids and labels in the file, a bounded number at a time."""
        return (self.tokens[start : start + 2**22] for start in range(0, len(self.tokens), 2**22))

    def _both(self, index: Any) -> np.ndarray:
        return self.tokens[self.starts[index] : self.starts[index] + 2 * int(self.entries[index]["length"])]


def flattened(examples: Iterable[Sample]) -> tuple[bytes, bytes]:
    """What to append to the file of tokens, and to that of entries."""
    tokens, entries = [], []
    for example in examples:
        ids, labels = (np.asarray(part, TOKEN).tobytes() for part in (example.input_ids, example.labels))
        digest = int.from_bytes(hashlib.blake2b(ids, digest_size=8).digest())
        tokens += [ids, labels]
        entries.append((len(example), example.longest, example.num_targets, digest, example.continues))
    return b"".join(tokens), np.array(entries, ENTRY).tobytes()


def fingerprint_of(entries: np.ndarray, tokens: Iterable[Any]) -> str:
    """Checkpoints hold this value, so its definition must stay."""
    digest = hashlib.sha256(entries["length"].astype("<i8").tobytes())
    for piece in tokens:
        digest.update(piece)
    return digest.hexdigest()
