"""The three kinds of language model, and how each keeps its rows in a `TokenSequence`."""

import enum
import zlib
from dataclasses import dataclass

import numpy as np

from llmft.batches.sample import IGNORED, Sample, TokenSequence

MASKABLE = -1
"""The label of a token that a step may hide."""
_HIDDEN, _SWAPPED = 0.8, 0.1


class Kind(enum.Enum):
    CAUSAL = "hf_causal_lm"
    SEQ2SEQ = "hf_seq2seq_lm"
    """An example is the source, which gets no loss, followed by the target."""
    MASKED = "hf_masked_lm"
    """A label is that of its own position."""

    @property
    def words(self) -> str:
        return {Kind.CAUSAL: "causal", Kind.SEQ2SEQ: "encoder-decoder", Kind.MASKED: "masked"}[self]


def joined(source: np.ndarray, target: np.ndarray) -> TokenSequence:
    """The target's first token must be trained, since that marks where the source ends."""
    labels = np.concatenate([np.full_like(source, IGNORED), target])
    return TokenSequence(np.concatenate([source, target.clip(min=0)]), labels)


def source_and_target(sequence: TokenSequence) -> tuple[np.ndarray, np.ndarray]:
    trained = np.flatnonzero(sequence.labels != IGNORED)
    start = trained[0] if len(trained) else len(sequence)
    return sequence.input_ids[:start], sequence.labels[start:]


def as_row(sequence: TokenSequence, kind: Kind) -> dict[str, np.ndarray]:
    """As a file would have it."""
    input_ids, labels = source_and_target(sequence) if kind is Kind.SEQ2SEQ else (sequence.input_ids, sequence.labels)
    return {"input_ids": input_ids, "labels": labels}


class MaskedSequence(TokenSequence):
    @property
    def num_targets(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORED))


@dataclass(frozen=True)
class Masking:
    """BERT's: of the chosen tokens, most are hidden, some swapped for any other, and the rest left as they are."""

    seed: int
    probability: float
    mask_id: int | None
    vocab_size: int
    varies: bool
    """From one epoch to the next. Every evaluation must hide the same tokens."""

    def of(self, example: Sample, epoch: int) -> Sample:
        return Sample(tuple(self(sequence, epoch) for sequence in example.sequences))

    def __call__(self, sequence: TokenSequence, epoch: int) -> MaskedSequence:
        """At least one token is chosen. An example that came with its own labels stays as it is."""
        if not len(maskable := np.flatnonzero(sequence.labels == MASKABLE)):
            return MaskedSequence(sequence.input_ids, sequence.labels)
        # Only the legacy generator is promised to give the same numbers in every NumPy release.
        random = np.random.RandomState(
            [self.seed, epoch * self.varies, zlib.crc32(sequence.input_ids.astype("<i4").tobytes())]
        )
        draws = random.random_sample(len(maskable))
        chosen = maskable[(draws < self.probability) | (draws == draws.min())]
        input_ids, labels = sequence.input_ids.copy(), np.full_like(sequence.labels, IGNORED)
        labels[chosen], fates = input_ids[chosen], random.random_sample(len(chosen))
        swapped = chosen[fates >= 1 - _SWAPPED]
        input_ids[chosen[fates < _HIDDEN]], input_ids[swapped] = (
            self.mask_id,
            random.randint(self.vocab_size, size=len(swapped)),
        )
        return MaskedSequence(input_ids, labels)
