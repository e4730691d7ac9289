"""Splits an evaluation set off the training data, by the seed alone."""

import dataclasses

import numpy as np

from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.summary import Summary
from llmft.runtime import ConfigError


def hold_out(dataset: Dataset, amount: float, seed: int) -> tuple[Dataset, Dataset]:
    """The training and the evaluation set. `amount` is a fraction or a count of examples. Copies stay together."""
    entries = dataset.entries
    count = int(amount) if amount >= 1 else max(1, round(amount * len(entries)))
    _, firsts, groups, sizes = np.unique(
        _group_keys(entries), return_index=True, return_inverse=True, return_counts=True
    )
    if count >= len(entries) or len(sizes) == 1:
        problem = f"{count:,} of {len(entries):,} examples leave none to train on; lower it"
        problem = problem if count >= len(entries) else "all examples are copies of one; add others"
        raise ConfigError(f"train_loader.dataset.holdout: {problem}.")
    # Only the legacy generator is promised to give the same numbers in every NumPy release.
    order = np.random.RandomState(seed).permutation(len(entries))[firsts].argsort()
    is_held = np.isin(groups, _filling(order, sizes, count))

    rows = np.cumsum(~entries["continues"]) - 1
    in_training = np.isin(rows, rows[~is_held])
    held_rows = int((~entries["continues"] & ~in_training).sum())
    summary = dataclasses.replace(
        dataset.summary, held_out=held_rows, pieces_held_out=int((is_held & in_training).sum())
    )
    return dataset.part(~is_held, summary), dataset.part(is_held, Summary(read=int(is_held.sum())))


def _group_keys(entries: np.ndarray) -> np.ndarray:
    """The same for copies, and for the two examples of a pair. Unlike a document's pieces, those differ in number."""
    keys = entries["digest"]
    seconds = np.flatnonzero(entries["continues"] & (entries["number"] != np.roll(entries["number"], 1)))
    while (keys[seconds] != keys[seconds - 1]).any():
        distinct, groups = np.unique(keys, return_inverse=True)
        for side in (seconds - 1, seconds):
            np.minimum.at(distinct, groups[side], np.minimum(keys[seconds], keys[seconds - 1]))
        keys = distinct[groups]
    return keys


def _filling(order: np.ndarray, sizes: np.ndarray, count: int) -> list[int]:
    """The first groups that fit into `count`, or else the smallest."""
    taken = []
    for group in order:
        if sizes[group] <= count:
            taken.append(group)
            if not (count := count - sizes[group]):
                break
    return taken or [order[sizes[order].argmin()]]
