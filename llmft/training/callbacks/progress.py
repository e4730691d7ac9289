"""The job's one progress display: a live bar on a terminal or in a notebook, and plain lines anywhere else."""

import datetime
import statistics
import time
from collections import deque

import rich.progress
from composer import Callback, Logger, State
from rich.console import Console

from llmft.config.monitor import is_evaluation
from llmft.run.records import described
from llmft.runtime.notebook import NotebookBar, is_in_notebook
from llmft.training.callbacks.metrics import Record

_SECONDS_BETWEEN_LINES = 10


class Progress(Callback):
    """Give `show` to a `MetricsRecorder` as a listener."""

    def __init__(self, total_steps: int, console: Console | None = None):
        self._total_steps = total_steps
        self._console = console or Console(
            highlight=False, markup=False, emoji=False, soft_wrap=True, force_jupyter=False
        )
        self._notebook_bar = NotebookBar() if is_in_notebook() else None
        self._bar = rich.progress.Progress(rich.progress.BarColumn(24), "{task.description}", console=self._console)
        self._task = self._bar.add_task("", total=total_steps)
        self._step_seconds: deque[float] = deque(maxlen=50)
        self._last_line = -float("inf")

    def show(self, record: Record) -> None:
        if is_evaluation(record):
            self._console.print(f"step {record['step']}/{self._total_steps}  {described(record)}")
        elif "tokens_per_second" not in record:
            return
        elif self._notebook_bar is not None:
            self._notebook_bar.show(record["step"], self._total_steps, self._describe(record))
        elif self._console.is_interactive:
            self._bar.update(self._task, completed=record["step"], description=self._describe(record))
            self._bar.start()
        else:
            line = self._describe(record)
            if record["step"] == self._total_steps or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
                self._console.print(line)
                self._last_line = time.monotonic()

    def fit_end(self, state: State, logger: Logger) -> None:
        self.close(state, logger)

    def close(self, state: State, logger: Logger) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _describe(self, record: Record) -> str:
        self._step_seconds.append(record["tokens"] / max(record["tokens_per_second"], 1e-3))
        # The median, so that a step spent compiling does not distort the estimate.
        seconds_left = statistics.median_low(self._step_seconds) * (self._total_steps - record["step"])
        reward = f"reward {record['reward']:.4g}  " if "reward" in record else ""
        return (
            f"step {record['step']}/{self._total_steps}  loss {record['loss']:.4f}  {reward}"
            f"{record['tokens_per_second']:,.0f} tokens/s  {datetime.timedelta(seconds=round(seconds_left))} left"
        )
