"""Splits an evaluation set off the training data, by the seed alone."""

import dataclasses

import numpy as np

from llmft.data.dataset import Dataset
from llmft.errors import ConfigError


def hold_out(dataset: Dataset, amount: float, seed: int) -> tuple[Dataset, Dataset]:
    """The training and the evaluation set. `amount` is a fraction or a count of whole rows."""
    count = int(amount) if amount >= 1 else max(1, round(amount * dataset.kept))
    if count >= dataset.kept:
        raise ConfigError(
            f"train_loader.dataset.holdout: {count:,} of {dataset.kept:,} rows leave none to train on; lower it."
        )
    # Only the legacy generator is promised to give the same numbers in every NumPy release.
    held = np.random.RandomState(seed).permutation(dataset.kept) < count
    is_held = held[np.cumsum([not example.continues for example in dataset.examples]) - 1]
    training, evaluation = (
        [example for example, flag in zip(dataset.examples, is_held, strict=True) if flag == side]
        for side in (False, True)
    )
    return dataclasses.replace(dataset, examples=training, held_out=count), Dataset(evaluation, read=count)
