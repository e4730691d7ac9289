"""A packed row in which the tokens that a sample's sequences start with stand only once."""

from collections.abc import Sequence

import numpy as np
import torch

from llmft.batches.microbatch import Microbatch
from llmft.batches.sample import Sample

# A shared token is still a key and a value of each sequence, which is about this much of what a token keeps.
_KEYS_SHARE = 1 / 8


def size_when_sharing(sample: Sample) -> int:
    """What it counts for in a microbatch's tokens."""
    return len(sample) - int(sum(sample.shared) * (1 - _KEYS_SHARE))


def share_saved(samples: Sequence[Sample]) -> float:
    return sum(sum(sample.shared) for sample in samples) / max(1, sum(map(len, samples)))


def without_repeats(row: Microbatch, shared: Sequence[int]) -> Microbatch:
    """`shared` is, for each of the row's segments, how many tokens it has from the one before."""
    lengths, starts = np.array(row["example_lengths"]), row["boundaries"].numpy()
    counts = np.pad(shared, (0, len(lengths) - len(shared)))
    is_own = np.arange(starts[-1]) >= np.repeat(starts[:-1] + counts, lengths)
    places = is_own.cumsum() - 1
    for before, start, count in zip(starts, starts[1:], counts[1:], strict=False):
        places[start : start + count] = places[before : before + count]
    own = torch.from_numpy(np.flatnonzero(is_own))
    return row | {
        "input_ids": row["input_ids"][:, own],
        "labels": row["labels"][:, own],
        "position_ids": row["position_ids"][:, own],
        "target_positions": torch.from_numpy(places)[row["target_positions"]],
        "places": torch.from_numpy(places),
        "own_tokens": own,
        "own_lengths": (lengths - counts).tolist(),
    }
