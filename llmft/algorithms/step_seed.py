"""Seeds each step anew, so that dropout needs no saved state to resume exactly."""

import numpy as np
from composer import Algorithm, Event, Logger, State
from composer.utils import dist, reproducibility


class StepSeed(Algorithm):
    def __init__(self, seed: int):
        self.seed = seed

    def match(self, event: Event, state: State) -> bool:
        return event == Event.BATCH_START

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        sequence = np.random.SeedSequence([self.seed, state.timestamp.batch.value, dist.get_global_rank()])
        reproducibility.seed_all(int(sequence.generate_state(1)[0]))
