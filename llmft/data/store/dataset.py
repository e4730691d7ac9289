"""A dataset whose examples are all known before training starts."""

from collections.abc import Sequence

import numpy as np

from llmft.batches.sample import Sample
from llmft.data.store.arrays import StoredSamples
from llmft.data.tokenize.summary import Account


class Dataset:
    def __init__(self, examples: Sequence[Sample], account: Account | None = None):
        self.examples = examples if isinstance(examples, StoredSamples) else StoredSamples.of(examples)
        self.account = account or Account(read=len(self.examples))

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Sample:
        return self.examples[index]

    @property
    def longest(self) -> int:
        """Of its sequences."""
        return int(self.examples.entries["longest"].max())

    def lengths(self) -> np.ndarray:
        return self.examples.entries["length"].astype(np.int64)

    def fingerprint(self) -> str:
        """Changes with any token or label, whether a file, the tokenizer or the template changed it."""
        return self.examples.fingerprint()

    def describe(self) -> str:
        return self.account.describe()
