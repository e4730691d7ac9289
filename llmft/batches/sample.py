"""What a row becomes: one example, the unit that steps are made of."""

from dataclasses import dataclass
from typing import Self

import numpy as np

IGNORED = -100
# In place of a later sequence's first label, which is never a target. Prepared shards hold it.
_NEW_SEQUENCE = -2


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Tokens that attend to each other, and to no others."""

    input_ids: np.ndarray
    labels: np.ndarray
    """Lined up with `input_ids`, not shifted. `IGNORED` marks a token that gets no loss."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def num_targets(self) -> int:
        # Nothing predicts the first token.
        return int(np.count_nonzero(self.labels[1:] != IGNORED))


@dataclass(frozen=True, eq=False)
class Sample:
    """It has several sequences where a chat's template rewrites the history."""

    sequences: tuple[TokenSequence, ...]
    continues: bool = False
    """Whether it is a later piece of the document that the sample before it is from."""

    @classmethod
    def from_flat(cls, input_ids: np.ndarray, labels: np.ndarray, continues: bool = False) -> Self:
        """The reverse of `input_ids` and `labels`."""
        if not len(starts := np.flatnonzero(labels == _NEW_SEQUENCE)):
            return cls((TokenSequence(input_ids, labels),), continues)
        labels = np.where(labels == _NEW_SEQUENCE, IGNORED, labels)
        return cls(tuple(map(TokenSequence, np.split(input_ids, starts), np.split(labels, starts))), continues)

    def __len__(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def num_targets(self) -> int:
        return sum(sequence.num_targets for sequence in self.sequences)

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences))

    @property
    def input_ids(self) -> np.ndarray:
        """Of one sequence after another."""
        return np.concatenate([sequence.input_ids for sequence in self.sequences])

    @property
    def labels(self) -> np.ndarray:
        """The same, with a mark where a later sequence starts."""
        labels = np.concatenate([sequence.labels for sequence in self.sequences])
        if len(self.sequences) > 1:
            labels[np.cumsum([len(sequence) for sequence in self.sequences[:-1]])] = _NEW_SEQUENCE
        return labels


def trained_on(input_ids: np.ndarray, spans: list[slice]) -> TokenSequence:
    labels = np.full_like(input_ids, IGNORED)
    for span in spans:
        labels[span] = input_ids[span]
    return TokenSequence(input_ids, labels)
