"""Seeds each step anew, so that dropout needs no saved state to resume exactly."""

import random

import numpy as np
import torch
from composer import Algorithm, Event, Logger, State
from composer.utils import dist


class StepSeed(Algorithm):
    def __init__(self, seed: int):
        self.seed = seed

    def match(self, event: Event, state: State) -> bool:
        return event == Event.BATCH_START

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        sequence = np.random.SeedSequence([self.seed, state.timestamp.batch.value, dist.get_global_rank()])
        seed = int(sequence.generate_state(1)[0])
        # Not torch.manual_seed, which takes a millisecond to note the call for each kind of device that is not there.
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
