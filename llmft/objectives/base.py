"""`Objective`: what a run minimises. It knows nothing of packing, sharding or Composer."""

import torch

from llmft.batches.sample import Sample
from llmft.model.forward.predictions import Predictions


class Objective:
    """`objective.name` takes a subclass's import path, and the section's other keys go to its `__init__`."""

    answers: tuple[str, ...] = ()
    """The keys of a row that each hold an answer to its prompt. With none, rows are those of supervised training."""
    number: str | None = None
    """The key of a row that holds a number, such as a label."""
    adds_up_over_tokens = False
    """If so, a sample's sequences need not share a microbatch."""

    def weight(self, sample: Sample) -> float:
        """Its share in the step's denominator."""
        return 1

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        """Each is summed over the whole step, divided by the step's weight, and logged under its name.

        Training minimises `objective` if there is one, and else `loss`.
        """
        raise NotImplementedError

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        """More figures for an evaluation's record, from the means of its terms."""
        return {}
