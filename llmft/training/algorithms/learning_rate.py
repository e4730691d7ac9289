"""Sets each step's learning rate from the clock."""

import warnings

from composer import Algorithm, Event, Logger, State
from composer.optim import ComposerScheduler


class LearningRate(Algorithm):
    """Use it in place of the Trainer's `schedulers`, which read the clock before it advances and so lag by a step."""

    def __init__(self, schedule: ComposerScheduler):
        self.schedule = schedule

    def match(self, event: Event, state: State) -> bool:
        return event == Event.BATCH_START

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        with warnings.catch_warnings():
            # A short run's warm-up rounds down to no steps, which is as it should be.
            warnings.filterwarnings("ignore", "The warmup duration is 0")
            factor = self.schedule(state)
        groups = state.optimizers[0].param_groups
        for group in groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        logger.log_metrics({"lr": groups[0]["lr"]})
