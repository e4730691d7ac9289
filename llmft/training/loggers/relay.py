"""Stands between the Trainer and the config's loggers, so that they hear each step once and over all ranks."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from composer import Event, Logger, State
from composer.loggers import LoggerDestination

from llmft.checkpoint.training_state import named_by_class
from llmft.config import Config
from llmft.config.dump import dump_config
from llmft.config.run_files import LOGGER_IDS
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.run.records import by_full_name
from llmft.runtime import ConfigError, redacted
from llmft.runtime.signals import Stopped
from llmft.storage.folders import storage_errors
from llmft.training.callbacks.metrics import TRAINERS_OWN, Record
from llmft.training.loggers.tracker import Tracker

# After these, nothing of a step or an evaluation is half done.
_SETTLED = (
    Event.FIT_START,
    Event.EPOCH_START,
    Event.BATCH_END,
    Event.BATCH_CHECKPOINT,
    Event.EVAL_END,
    Event.EVAL_AFTER_ALL,
    Event.EVAL_STANDALONE_END,
    Event.EPOCH_END,
    Event.EPOCH_CHECKPOINT,
    Event.FIT_END,
)


def saved_run_ids(folder: RunFolder) -> dict[str, str]:
    """They are in no checkpoint: a job may die before its first, and a run from `load_path` is a new one."""
    with _using(folder):
        if ranks.rank() != 0 or LOGGER_IDS not in folder.storage.names():
            return {}
        content = folder.storage.fetch(LOGGER_IDS).read_bytes()
    with contextlib.suppress(ValueError, AttributeError):
        return {name: str(run_id) for name, run_id in json.loads(content).items()}
    raise ConfigError(f"save_folder: {folder}/{LOGGER_IDS} is damaged; delete it, and the loggers start new runs.")


class Relay(LoggerDestination):
    """Give `add_record` to a `MetricsRecorder`. `history` is `metrics.jsonl` so far."""

    def __init__(self, loggers: Sequence[LoggerDestination], config: Config, folder: RunFolder, history: bytes):
        self._loggers = list(loggers)
        self._trackers = [logger for logger in loggers if isinstance(logger, Tracker)]
        self._config, self._folder, self._history = config, folder, history
        self._pending: defaultdict[int, dict[str, Any]] = defaultdict(dict)
        self._records: list[Record] = []
        self._opened: tuple[State, Logger] | None = None

    def add_record(self, record: Record) -> None:
        self._records.append(by_full_name(record))

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if self._loggers:
            self._pending[step or 0] |= {name: metrics[name] for name in metrics if not TRAINERS_OWN.fullmatch(name)}

    def log_hyperparameters(self, hyperparameters: dict[str, Any]) -> None:
        for logger in self._loggers:
            logger.log_hyperparameters(redacted(hyperparameters))

    def log_table(self, *arguments: Any, **options: Any) -> None:
        for logger in self._loggers:
            logger.log_table(*arguments, **options)

    def log_images(self, *arguments: Any, **options: Any) -> None:
        for logger in self._loggers:
            logger.log_images(*arguments, **options)

    def upload_file(self, *arguments: Any, **options: Any) -> None:
        for logger in self._loggers:
            logger.upload_file(*arguments, **options)

    def can_upload_files(self) -> bool:
        return any(logger.can_upload_files() for logger in self._loggers)

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.BATCH_END:
            # Within a step, Composer's clock still shows the one before.
            step = state.timestamp.batch.value
            self._pending[step] = self._pending.pop(step - 1, {}) | self._pending[step]
        if event in _SETTLED:
            self._send()
        for destination in self._loggers:
            destination.run_event(event, state, logger)
        if event == Event.INIT:
            self._opened = state, logger
            self.log_hyperparameters(dump_config(self._config, keeps_settings=True))
            if ranks.rank() == 0 and self._trackers:
                self._catch_up()

    def state_dict(self) -> dict[str, Any]:
        states = {name: logger.state_dict() for name, logger in named_by_class(self._loggers).items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, logger in named_by_class(self._loggers).items():
            if name in state:
                logger.load_state_dict(state[name])

    def post_close(self) -> None:
        """Not `close`, in which a callback may still log."""
        opened, self._opened = self._opened, None
        if opened is not None:
            with contextlib.ExitStack() as each:
                for logger in self._loggers:
                    each.callback(logger.post_close)
                    each.callback(logger.close, *opened)

    @contextlib.contextmanager
    def reporting_the_end(self) -> Iterator[None]:
        """Closes the loggers while the cause is at hand. At the process's exit they would report a success."""
        try:
            yield
        except BaseException as cause:
            for tracker in self._trackers:
                tracker.note_early_end(is_failure=not isinstance(cause, Stopped))
            with contextlib.suppress(Exception):
                self.post_close()
            raise

    def _catch_up(self) -> None:
        for tracker in self._trackers:
            for record in map(json.loads, self._history.splitlines() if tracker.lacks_history() else ()):
                tracker.log_metrics(_values_of(by_full_name(record)), record["step"])
        run_ids = saved_run_ids(self._folder) | {tracker.name: tracker.run_id for tracker in self._trackers}
        with _using(self._folder):
            self._folder.storage.put(LOGGER_IDS, json.dumps(run_ids).encode())

    def _send(self) -> None:
        for record in self._records:
            self._pending[record["step"]] |= record
        for step in sorted(self._pending):
            if values := _values_of(self._pending[step]):
                for logger in self._loggers:
                    logger.log_metrics(dict(values), step)
        self._records.clear()
        self._pending.clear()


def _values_of(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_number(value) for name, value in metrics.items() if name != "step" and value is not None}


def _as_number(value: Any) -> Any:
    is_scalar = isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    return value.item() if is_scalar else value


def _using(folder: RunFolder) -> contextlib.AbstractContextManager[None]:
    return storage_errors(ConfigError, f"save_folder: cannot use {folder}", "mend that and run the same command again")
