"""A dataset whose examples are all known before training starts."""

from collections.abc import Sequence

import numpy as np

from llmft.data.account import Account
from llmft.data.example import Example
from llmft.data.stored import StoredExamples


class Dataset:
    def __init__(self, examples: Sequence[Example], account: Account | None = None):
        self.examples = examples if isinstance(examples, StoredExamples) else StoredExamples.of(examples)
        self.account = account or Account(read=int((~self.examples.entries["continues"]).sum()))

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    def lengths(self) -> np.ndarray:
        return self.examples.entries["length"].astype(np.int64)

    def fingerprint(self) -> str:
        """Changes with any token or label, whether a file, the tokenizer or the template changed it."""
        return self.examples.fingerprint()

    def describe(self) -> str:
        return self.account.describe()
