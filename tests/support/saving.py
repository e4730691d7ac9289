"""Recipes that run with given savings of memory, or count what a pass keeps."""

import functools
from unittest import mock

import composer
import torch

from llmft.memory.budget import Budget
from tests.support.jobs import RecordingRecipe


class Imposing:
    """For a recipe. Every microbatch has all of its `savings`, however small it is."""

    def build_fast_paths(self, model, plan):
        with mock.patch("llmft.training.recipe.is_short_of_memory", return_value=True):
            return super().build_fast_paths(model, plan)

    def build_callbacks(self):
        recipe = self

        class Impose(composer.Callback):
            def fit_start(self, state, logger):
                recipe.microbatching._trusts_the_estimate = False
                recipe.microbatching.use(state, recipe.savings)

        return [*super().build_callbacks(), Impose()]


class Saving(Imposing, RecordingRecipe):
    """`probe` has each block's idle products."""

    def __init__(self, config, savings):
        super().__init__(config)
        self.savings = Budget(2048, **savings)

    def run(self):
        super().run()
        self.probe = [own.idle.numbers for own in self.fast_paths.shortcuts.values()]


def saving(**savings):
    return functools.partial(Saving, savings=savings)


def peak_bytes(work):
    """The most that the host's tensors grow by while it runs."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return (
        torch.tensor([event.nbytes() for event in sorted(changes, key=lambda own: own.start_ns())])
        .cumsum(0)
        .max()
        .item()
    )
