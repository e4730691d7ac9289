"""The sizes that `llmft plan` reckons with: the data's if its files are here, or else the most that may be."""

import glob
import math
import os
from typing import NamedTuple

from llmft.config import Config
from llmft.config.units import Duration
from llmft.data.sets import build_datasets
from llmft.data.steps.dealing import BaseSteps, longest_sequence
from llmft.data.tokenize.loading import load_tokenizer
from llmft.parallel.dims import ParallelDims
from llmft.runtime import ConfigError, say
from llmft.training.blueprint import Blueprint


def finds_its_files(config: Config) -> bool:
    for key, loader in config.loaders().items():
        path = os.path.expanduser(loader.dataset.path or "")
        if not os.path.exists(path) and not glob.glob(path, recursive=True):
            say(f"The plan does without the data. {key}.dataset names no file on this machine.")
            return False
    return True


class RunLength(NamedTuple):
    steps: int
    usual_tokens: int
    """Of a rank's share of a step."""


def example_sizes(
    config: Config, blueprint: Blueprint, dims: ParallelDims, reads_data: bool
) -> tuple[int, int, RunLength | None]:
    """The longest sequence and a rank's most tokens of a step. The run's length is known if those are the data's."""
    if reads_data:
        try:
            tokenizer = load_tokenizer(config, kind=blueprint.kind)
            steps = blueprint.steps_of(
                build_datasets(config, lambda loader, key: blueprint.read_dataset(loader, key, tokenizer))
            )
        except ConfigError as error:
            say(f"The plan does without the data. {error}")
        else:
            share = steps["train_loader"].largest_share(dims.data_ranks)
            length = _length_of(config, steps["train_loader"], dims)
            return longest_sequence(steps.values()), math.ceil(share / dims.context), length
    answers = max(len(blueprint.keys.answers), getattr(blueprint.objective, "samples", 1))
    sequences = math.ceil(config.global_train_batch_size / dims.data_ranks) * answers
    return blueprint.longest, math.ceil(sequences * blueprint.longest / dims.context), None


def _length_of(config: Config, steps: BaseSteps, dims: ParallelDims) -> RunLength:
    duration, tokens = Duration.parse(config.max_duration), max(1, sum(steps.usual_lengths(dims.data_ranks)))
    assert duration is not None
    # An exact count would go through every step.
    count = math.ceil(duration.amount / (tokens * dims.data_ranks)) if duration.unit == "tok" else steps.count(duration)
    return RunLength(count, tokens)
