"""A microbatch's sequences as the tensors that the model reads.

All that depends on the values of the labels is worked out here, on the host, so that the model never waits for the GPU.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llmft.batches.grouping import Layout
from llmft.batches.sample import IGNORED, TokenSequence
from llmft.data.kinds import Kind, as_row

Microbatch = dict[str, Any]

# A rank with no sequences left still has to take part in each gather and reduction. Its loss is given no weight.
_FILLER = TokenSequence(np.zeros(2, np.int32), np.array([IGNORED, 3], np.int32))


def collate(
    sequences: Sequence[TokenSequence], layout: Layout, row_multiple: int = 1, kind: Kind = Kind.CAUSAL
) -> Microbatch:
    """A packed row's length is rounded up to `row_multiple`. With no sequences, the microbatch is a filler."""
    present = sequences or [_FILLER]
    batch = _packed(present, row_multiple) if layout is Layout.PACKED else _padded(present, kind)
    return batch | {
        "target_positions": target_positions(batch["labels"], kind),
        "num_examples": len(sequences),
        "num_tokens": sum(map(len, sequences)),
        "num_targets": sum(sequence.num_targets for sequence in sequences),
    }


def target_positions(labels: torch.Tensor, kind: Kind) -> torch.Tensor:
    """The flat positions whose output is trained."""
    is_trained = labels != IGNORED
    if kind is Kind.CAUSAL:
        is_trained = torch.nn.functional.pad(is_trained[:, 1:], (0, 1))
    return is_trained.flatten().nonzero().squeeze(1)


def _packed(sequences: Sequence[TokenSequence], row_multiple: int) -> Microbatch:
    lengths = [len(sequence) for sequence in sequences]
    spare = -sum(lengths) % row_multiple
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


def _padded(sequences: Sequence[TokenSequence], kind: Kind) -> Microbatch:
    rows = [as_row(sequence, kind) for sequence in sequences]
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
