"""`Objective`: what a run minimises. It knows nothing of packing, sharding or Composer."""

from collections.abc import Sequence

import numpy as np
import torch

from llmft.batches.sample import Sample
from llmft.data.shape.answers import ObjectiveKeys
from llmft.model.forward.predictions import Predictions


class Objective:
    """`objective.name` takes a subclass's import path, and the section's other keys go to its `__init__`."""

    answers: tuple[str, ...] = ()
    """The keys of a row that each hold an answer to its prompt. With none, rows are those of supervised training."""
    number: str | None = None
    """The key of a row that holds a number, such as a label."""
    adds_up_over_tokens = False
    """If so, a sample's sequences need not share a microbatch."""
    has_dropout = True
    needs_reference = False
    writes = needs_first_logprobs = False
    """See `OnPolicy`."""
    reference: str | None = None
    """Another model than the one that the run starts from."""
    teacher: str | None = None
    teacher_quantization: str | None = None
    score_names: tuple[str, ...] = ()
    """With any, the model gives each sequence these scores in place of its tokens' logits."""
    problem_type = "regression"
    """What transformers shall take those for."""

    def keys(self) -> ObjectiveKeys:
        """What it takes from a row."""
        return ObjectiveKeys(tuple(self.answers), self.number)

    def check_numbers(self, training: np.ndarray, evaluation: np.ndarray) -> None:
        """May refuse the data by its rows' numbers, if they are known before the run."""

    def companions(self, step: list[Sample], longest: int) -> list[Sample]:
        """None, or a sample for each of a step's, which the model and the reference read before that step."""
        return []

    def before_step(self, mean_log_ratio: float) -> None:
        """Hears by how much the companions' log-probabilities exceed the reference's."""

    def weight(self, sample: Sample) -> float:
        """Its share in the step's denominator."""
        return 1

    def to_compute(self, sample: Sample) -> Sample:
        """What goes through the model in its place."""
        return sample

    def inputs(self, samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        """What `terms` finds in `predictions.inputs` for a microbatch of these."""
        return {}

    def terms(self, predictions: Predictions) -> dict[str, torch.Tensor]:
        """Each is summed over the whole step, divided by the step's weight, and logged under its name.

        Training minimises `objective` if there is one, and else `loss`. A name such as `_count` is only for `derived`.
        """
        raise NotImplementedError

    def derived(self, means: dict[str, float]) -> dict[str, float]:
        """More figures for a step's or an evaluation's record, from the means of its terms and their `_weight`."""
        return {}
