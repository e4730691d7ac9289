"""`OnPolicy`: an objective that trains on what the model itself has just written."""

from collections.abc import Callable

from llmft.batches.request import Request
from llmft.batches.sample import Sample
from llmft.objectives.base import Objective


class OnPolicy(Objective):
    adds_up_over_tokens, has_dropout = True, False
    writes = writes_in_evaluation = True
    samples = 1
    """The most answers to one row."""
    max_new_tokens: int
    temperature: float
    needs_first_logprobs = False
    """If so, each sequence comes with its `reference`, from the weights that the run started with."""

    def requests(self, sample: Sample, seed: int, room: Callable[[int], int]) -> list[Request]:
        """`seed` is the step's, and `room` gives the most tokens of an answer, for a prompt's."""
        raise NotImplementedError

    def answered(self, sample: Sample, requests: list[Request], answers: list[list[int]], stops: list[int]) -> Sample:
        raise NotImplementedError
