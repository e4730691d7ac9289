"""A tokenised example: the unit that steps are made of."""

from dataclasses import dataclass

import numpy as np

IGNORED = -100


@dataclass(frozen=True, eq=False)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray
    """Lined up with `input_ids`, not shifted. `IGNORED` marks a token that gets no loss."""
    continues: bool = False
    """Whether it is a later piece of the document that the example before it is from."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def num_targets(self) -> int:
        # Nothing predicts the first token.
        return int(np.count_nonzero(self.labels[1:] != IGNORED))
