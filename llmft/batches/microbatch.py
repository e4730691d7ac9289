"""A microbatch's sequences as the tensors that the model reads.

All that depends on the values of the labels is worked out on the host, so that the model never waits for the GPU.
"""

import enum
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import torch

from llmft.batches.sample import IGNORED, TokenSequence

OWN_INPUT = "objective/"
"""Before the name of a tensor that an objective has added to a microbatch."""


class Layout(enum.Enum):
    """How the examples of a microbatch reach the model, from the fastest way to the safest."""

    PACKED = "packed"
    PADDED = "padded"
    SINGLE = "one example at a time"


class Microbatch(TypedDict, total=False):
    """A plain batch of transformers' is one too."""

    input_ids: torch.Tensor
    labels: torch.Tensor
    attention_mask: torch.Tensor
    target_positions: torch.Tensor
    """The flat positions whose output is trained."""
    target_labels: torch.Tensor
    target_ids: torch.Tensor
    """An encoder-decoder's target, in a batch without labels."""
    # In a packed row:
    position_ids: torch.Tensor
    boundaries: torch.Tensor
    example_lengths: list[int]
    # Where it shares prefixes, those two are of the whole sequences:
    places: torch.Tensor
    """In the row, of each token of theirs."""
    own_tokens: torch.Tensor
    """The reverse: among those, each of the row's."""
    own_lengths: list[int]
    # For each sample:
    answer_targets: list[list[int]]
    numbers: list[float]
    classes: list[list[int]]
    references: list[list[float]]
    # Of the whole, and all 0 for a filler:
    num_examples: int
    num_parts: int
    """Into how many microbatches it could be split."""
    num_tokens: int
    num_targets: int
    weight: float
    teacher: Any
    """Its `Predictions` for this microbatch."""
    # Its place in the step:
    is_first: bool
    is_last: bool
    mean_lengths: list[float]


def packed(sequences: Sequence[TokenSequence], row_multiple: int, repeats: int = 0) -> Microbatch:
    """One row, whose length is rounded up to `row_multiple`, once so many `repeats` have been taken out."""
    lengths = [len(sequence) for sequence in sequences]
    spare = (repeats - sum(lengths)) % row_multiple
    labels = _row([sequence.labels for sequence in sequences], spare, IGNORED)
    # A sequence's last position must not predict its neighbour's first token.
    labels[0, np.cumsum([0, *lengths[:-1]])] = IGNORED
    segments = [*lengths, spare] if spare else lengths
    return {
        "input_ids": _row([sequence.input_ids for sequence in sequences], spare, 0),
        "labels": labels,
        "position_ids": _row([np.arange(length) for length in lengths], spare, 0),
        "boundaries": torch.tensor(np.cumsum([0, *segments]), dtype=torch.int32),
        "example_lengths": segments,
    }


def padded(rows: Sequence[dict[str, np.ndarray]]) -> Microbatch:
    inputs = [row["input_ids"] for row in rows]
    return {
        "input_ids": _rows(inputs, 0),
        "labels": _rows([row["labels"] for row in rows], IGNORED),
        "attention_mask": _rows(list(map(np.ones_like, inputs)), 0),
    }


def _rows(rows: list[np.ndarray], fill: int) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.cat([_row([row], width - len(row), fill) for row in rows])


def _row(parts: list[np.ndarray], spare: int, fill: int) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([*parts, np.full(spare, fill)], dtype=np.int64)).unsqueeze(0)
