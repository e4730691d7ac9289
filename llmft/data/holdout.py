"""Splits an evaluation set off the training data, by the seed alone."""

import dataclasses

import numpy as np

from llmft.data.dataset import Dataset
from llmft.errors import ConfigError


def hold_out(dataset: Dataset, amount: float, seed: int) -> tuple[Dataset, Dataset]:
    """The training and the evaluation set. `amount` is a fraction or a count of whole rows."""
    rows = dataset.account.kept
    count = int(amount) if amount >= 1 else max(1, round(amount * rows))
    if count >= rows:
        raise ConfigError(f"train_loader.dataset.holdout: {count:,} of {rows:,} rows leave none to train on; lower it.")
    # Only the legacy generator is promised to give the same numbers in every NumPy release.
    held = np.random.RandomState(seed).permutation(rows) < count
    is_held = held[np.cumsum(~dataset.examples.entries["continues"]) - 1]
    training = Dataset(dataset.examples[~is_held], dataclasses.replace(dataset.account, held_out=count))
    return training, Dataset(dataset.examples[is_held])
