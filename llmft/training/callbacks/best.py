"""Follows the evaluations: which checkpoint is the best, and whether the loss has stopped falling."""

import json
import math

from composer import Callback, Logger, State

from llmft.config.schema import EarlyStoppingConfig
from llmft.parallel import ranks
from llmft.run.start import Start


class Best(Callback):
    """It saves no state: all follows from the evaluations' records, so a resumed run comes to the same decisions."""

    def __init__(self, start: Start, early_stopping: EarlyStoppingConfig | None):
        self._early_stopping, self._compares_after = early_stopping, start.compares_after
        self.saved_steps = set(start.saved)
        records = (json.loads(line) for line in start.metrics.splitlines() if b'"eval_loss"' in line)
        self.losses = {
            record["step"]: record["eval_loss"] for record in records if record["step"] > start.compares_after
        }
        """Of the trained model, by step."""

    @property
    def step(self) -> int | None:
        """That of the checkpoint with the lowest loss. Of equals, the earliest."""
        steps = [step for step, loss in self.losses.items() if step in self.saved_steps and not math.isnan(loss)]
        return min(steps, key=self.losses.__getitem__, default=None)

    @property
    def is_out_of_patience(self) -> bool:
        if self._early_stopping is None:
            return False
        lowest, waited = math.inf, 0
        for loss in self.losses.values():
            lowest, waited = (loss, 0) if loss < lowest - self._early_stopping.min_delta else (lowest, waited + 1)
        return waited >= self._early_stopping.patience

    def eval_end(self, state: State, logger: Logger) -> None:
        if (step := state.timestamp.batch.value) > self._compares_after:
            # Rank 0's, as recorded: a last bit of difference must not stop one rank alone.
            self.losses[step] = ranks.from_rank_zero(float(state.eval_metric_values["Loss"]))
        if self.is_out_of_patience:
            state.stop_training()
