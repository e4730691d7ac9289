"""What a row becomes: one example, the unit that steps are made of."""

import functools
import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np

IGNORED = -100
# In place of a later sequence's first label, which is never a target. Prepared shards hold it.
_NEW_SEQUENCE, _NEW_ANSWER = -2, -3
# After the last sequence, beside the number of each class.
_CLASS = -4


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Tokens that attend to each other, and to no others."""

    input_ids: np.ndarray
    labels: np.ndarray
    """Lined up with `input_ids`, not shifted. `IGNORED` marks a token that gets no loss."""
    reference: np.ndarray | None = None
    """The reference's log-probability of each target, for an objective that asks for those."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def num_targets(self) -> int:
        # Nothing predicts the first token.
        return int(np.count_nonzero(self.labels[1:] != IGNORED))


@dataclass(frozen=True, eq=False)
class Sample:
    """It has several sequences where a row has several answers, or a chat's template rewrites the history."""

    sequences: tuple[TokenSequence, ...]
    continues: bool = False
    """Whether it is a later piece of the document that the sample before it is from."""
    answer_starts: tuple[int, ...] = ()
    """Where in `sequences` each answer after the first begins."""
    number: float = 0
    """The row's own, such as a label or a margin."""
    classes: tuple[int, ...] = ()
    """Where a row has several labels."""
    reference: tuple[float, ...] = ()
    """The reference's log-probability of each answer."""
    companion: "Sample | None" = None
    """What the objective has made of it and of its step, to look at before that step."""

    @classmethod
    def of_answers(cls, answers: list[list[TokenSequence]], number: float = 0, classes: tuple[int, ...] = ()) -> Self:
        starts = tuple(itertools.accumulate(map(len, answers[:-1])))
        return cls(tuple(itertools.chain(*answers)), answer_starts=starts, number=number, classes=classes)

    @classmethod
    def from_flat(cls, input_ids: np.ndarray, labels: np.ndarray, continues: bool = False, number: float = 0) -> Self:
        """The reverse of `input_ids` and `labels`."""
        classes = tuple(input_ids[labels == _CLASS].tolist()) if len(labels) and labels[-1] == _CLASS else ()
        if classes:
            input_ids, labels = input_ids[: -len(classes)], labels[: -len(classes)]
        if not len(starts := np.flatnonzero(is_mark := (labels == _NEW_SEQUENCE) | (labels == _NEW_ANSWER))):
            return cls((TokenSequence(input_ids, labels),), continues, (), number, classes)
        parts = np.split(input_ids, starts), np.split(np.where(is_mark, IGNORED, labels), starts)
        answer_starts = 1 + np.flatnonzero(labels[starts] == _NEW_ANSWER)
        return cls(tuple(map(TokenSequence, *parts)), continues, tuple(answer_starts.tolist()), number, classes)

    @property
    def answers(self) -> list[tuple[TokenSequence, ...]]:
        return [self.sequences[start:end] for start, end in itertools.pairwise([0, *self.answer_starts, None])]

    def __len__(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def num_targets(self) -> int:
        return sum(sequence.num_targets for sequence in self.sequences)

    @functools.cached_property
    def shared(self) -> list[int]:
        """For each sequence, how many of its first tokens are those of the one before. Its last is its own."""
        counts = [0]
        for before, sequence in itertools.pairwise(self.sequences):
            most = min(len(before), len(sequence) - 1)
            counts.append(int(np.append(before.input_ids[:most] != sequence.input_ids[:most], True).argmax()))
        return counts

    @property
    def longest(self) -> int:
        return max(map(len, self.sequences))

    @property
    def input_ids(self) -> np.ndarray:
        """Of one sequence after another, and then the classes."""
        return np.concatenate([*(sequence.input_ids for sequence in self.sequences), np.array(self.classes, np.int32)])

    @property
    def labels(self) -> np.ndarray:
        """The same, with a mark where a later sequence starts."""
        marks = np.full(len(self.classes), _CLASS, np.int32)
        labels = np.concatenate([*(sequence.labels for sequence in self.sequences), marks])
        for number, start in enumerate(itertools.accumulate(map(len, self.sequences[:-1])), 1):
            labels[start] = _NEW_ANSWER if number in self.answer_starts else _NEW_SEQUENCE
        return labels


def trained_on(input_ids: np.ndarray, spans: list[slice]) -> TokenSequence:
    labels = np.full_like(input_ids, IGNORED)
    for span in spans:
        labels[span] = input_ids[span]
    return TokenSequence(input_ids, labels)
