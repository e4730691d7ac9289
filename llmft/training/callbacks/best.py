"""Follows the evaluations: which checkpoint is the best, and whether the monitored figure has stopped improving."""

import math

from composer import Callback, Logger, State

from llmft.config.monitor import Monitor
from llmft.config.schema import EarlyStoppingConfig
from llmft.parallel import ranks
from llmft.run.records import Record, read_records
from llmft.run.start import Start
from llmft.runtime import ConfigError, listed


class Best(Callback):
    """It saves no state: all follows from the evaluations' records, so a resumed run comes to the same decisions."""

    def __init__(self, start: Start, monitor: Monitor, early_stopping: EarlyStoppingConfig | None):
        self.monitor, self._early_stopping = monitor, early_stopping
        self._compares_after = start.compares_after.get(monitor.section, 0)
        self.saved_steps, self._latest = set(start.saved), Record()
        self.values: dict[int, float | None] = {}
        """Of the trained model, by step."""
        for record in filter(monitor.is_about, read_records(start.metrics)[0]):
            self._note(record)

    @property
    def step(self) -> int | None:
        """That of the best checkpoint. Of equals, the earliest."""
        costs = {step: self.monitor.cost(value) for step, value in self.values.items() if step in self.saved_steps}
        return min((step for step in costs if not math.isnan(costs[step])), key=costs.__getitem__, default=None)

    @property
    def is_out_of_patience(self) -> bool:
        if self._early_stopping is None:
            return False
        lowest, waited = math.inf, 0
        for cost in map(self.monitor.cost, self.values.values()):
            lowest, waited = (cost, 0) if cost < lowest - self._early_stopping.min_delta else (lowest, waited + 1)
        return waited >= self._early_stopping.patience

    def hear(self, record: Record) -> None:
        """Give this to a `MetricsRecorder`."""
        self._latest = record if self.monitor.is_about(record) else self._latest

    def eval_after_all(self, state: State, logger: Logger) -> None:
        # Rank 0's, as recorded: a last bit of difference must not stop one rank alone.
        if (record := ranks.from_rank_zero(self._latest)) and self.monitor.metric not in record:
            known = (name for name in record if name.startswith("eval_") and name != "eval_set")
            raise ConfigError(f"monitor: the evaluation gives no {self.monitor.metric}; use {listed(known)}.")
        self._note(record)
        if self.is_out_of_patience:
            state.stop_training()

    eval_standalone_end = eval_after_all

    def _note(self, record: Record) -> None:
        if self.monitor.metric in record and record["step"] > self._compares_after:
            self.values[record["step"]] = record[self.monitor.metric]
