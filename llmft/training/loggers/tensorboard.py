"""Composer's TensorBoard logger, with one curve over all of a run's jobs."""

import os
import time
from pathlib import Path
from typing import Any

from composer import Logger, State
from composer.loggers import TensorboardLogger

from llmft.parallel import ranks
from llmft.runtime import ConfigError
from llmft.training.loggers.tracker import Place, Tracker, numbers_of


class TensorBoard(Tracker, TensorboardLogger):
    name = "tensorboard"

    def __init__(self, place: Place, **arguments: Any):
        # Each step, so that a killed job has lost nothing from before its checkpoint.
        arguments.setdefault("flush_interval", 1)
        super().__init__(**arguments)
        if "://" in str(self.log_dir):
            raise ConfigError("loggers.tensorboard.log_dir: a URL is not supported; name a local folder.")
        self._place = place
        self.run_id = str(place.config.run_name)
        with self.starting("set log_dir to a folder that you can write to"):
            if self.log_dir is None:
                self._folder = self.local_folder(place, "log_dir")
            else:
                self._folder = Path(self.log_dir).expanduser() / self.run_id
            if ranks.rank() == 0:
                self._folder.mkdir(parents=True, exist_ok=True)
        self._earlier_files = list(self._folder.glob("events.out.tfevents.*"))

    def lacks_history(self) -> bool:
        return not self._earlier_files or self.name not in self._place.run_ids

    def init(self, state: State, logger: Logger) -> None:
        if ranks.rank() != 0:
            return
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard reads the files in the order of their names, which start with the second of their making.
        time.sleep(min(1, max([0, *(1 + os.path.getmtime(file) - time.time() for file in self._earlier_files)])))
        # It hides what the earlier files hold from this step on.
        first_step = 0 if self.lacks_history() or not self._place.step else self._place.step + 1
        self.writer = SummaryWriter(str(self._folder), purge_step=first_step)

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        super().log_metrics(numbers_of(metrics), step)

    def log_hyperparameters(self, hyperparameters: dict[str, Any]) -> None:
        """Composer's would show them as a second run."""

    def log_images(self, *arguments: Any, **options: Any) -> None:
        if self.writer is not None:
            super().log_images(*arguments, **options)

    def batch_end(self, state: State, logger: Logger) -> None:
        if state.timestamp.batch.value % self.flush_interval == 0:
            self.epoch_end(state, logger)

    def epoch_end(self, state: State, logger: Logger) -> None:
        # Composer's own way to flush starts a new file each time.
        if self.writer is not None:
            self.writer.flush()

    eval_end = fit_end = epoch_end

    def close(self, state: State, logger: Logger) -> None:
        if self.writer is not None:
            self.writer.close()
            self.writer = None
