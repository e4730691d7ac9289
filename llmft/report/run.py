"""What a run's folder holds, running or finished. Only `run.json` must be there."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from llmft.config.dump import flattened
from llmft.config.run_files import ANSWERS, CONFIG, FORMAT_VERSION, METRICS, SAMPLES, STARTS, STATUS
from llmft.report.changes import Changes, read_changes
from llmft.report.metrics import RECORDED
from llmft.run.records import Record, Series, read_records, read_series
from llmft.runtime import ConfigError, redacted
from llmft.storage.folders import Storage, storage_errors


@dataclass(frozen=True)
class Event:
    """A restart, a change of the world size, or both."""

    step: int
    """The steps done before it."""
    start: Record | None
    resize: tuple[int, int] | None

    def __str__(self) -> str:
        if self.resize is None:
            return "Restart"
        return f"{'World' if self.start is None else 'Restart, world'} size {self.resize[0]} to {self.resize[1]}"


@dataclass
class Run:
    name: str
    location: str
    is_finished: bool
    best_step: int | None
    """That of the exported weights, where they are not the last."""
    settings: dict[str, str]
    """By dotted key."""
    series: dict[str, Series]
    starts: list[Record]
    samples: list[Record]
    warnings: list[str]
    changes: list[Changes]

    @property
    def last_step(self) -> int:
        return max((int(series.steps[-1]) for series in self.series.values()), default=0)

    @property
    def latest_start(self) -> Record:
        return self.starts[-1] if self.starts else {}

    def events(self) -> list[Event]:
        # From the steps, which older folders have too.
        resizes = {}
        if (sizes := self.series.get("world_size")) is not None:
            for index in np.flatnonzero(np.nan_to_num(np.diff(sizes.values))):
                resizes[int(sizes.steps[index])] = (int(sizes.values[index]), int(sizes.values[index + 1]))
        # Of several starts from one step, the last is the one whose steps were kept.
        restarts = [Event(start["step"], start, resizes.pop(start["step"], None)) for start in self.starts[:0:-1]]
        others = [Event(step, None, resize) for step, resize in resizes.items()]
        return sorted([*reversed(restarts), *others], key=lambda event: event.step)


def read_runs(folders: Sequence[Storage]) -> list[Run]:
    """Each with a name of its own."""
    runs = [_read_run(folder) for folder in folders]
    uses = Counter(run.name for run in runs)
    for number, run in enumerate(runs, 1):
        if uses[run.name] > 1:
            run.name = f"{run.name} ({number})"
    return runs


def _read_run(folder: Storage) -> Run:
    with storage_errors(ConfigError, f"cannot read {folder}", "name a run's save_folder"):
        names = folder.names()
        if STATUS not in names:
            cause = f"it has no {STATUS}" if names else "it is empty or does not exist"
            raise ConfigError(f"{folder} is not a run: {cause}; name the save_folder of a job that has started.")
        files = {
            name: folder.fetch(name).read_bytes() if name in names else b""
            for name in (STATUS, CONFIG, METRICS, STARTS, SAMPLES)
        }
    is_finished, best_step, identity = _outcome(files[STATUS], f"{folder}/{STATUS}")
    damaged, warnings = {}, []
    series, damaged[METRICS] = read_series(files[METRICS], RECORDED)
    starts, damaged[STARTS] = read_records(files[STARTS])
    samples, damaged[SAMPLES] = read_records(files[SAMPLES])
    warnings += [f"Damaged lines of {name} left out: {count:,}." for name, count in damaged.items() if count]
    try:
        values = redacted(yaml.safe_load(files[CONFIG]) or {})
        settings = {key: _text(value) for key, value in flattened(values, splits_arguments=True)}
    except (yaml.YAMLError, AttributeError):
        settings = {}
        warnings.append(f"{CONFIG} is damaged, and left out.")
    # The config has only the references of what came from the environment.
    settings |= {key: _text(redacted(identity[key])) for key in identity if "${" in settings.get(key, "")}
    name = settings.get("run_name", "")
    name = name if name and "${" not in name else str(folder).rpartition("/")[2]
    changes = read_changes(folder, series, best_step) if ANSWERS in names else []
    return Run(
        name, str(folder), is_finished, best_step, settings, series, redacted(starts), samples, warnings, changes
    )


def _outcome(content: bytes, place: str) -> tuple[bool, int | None, dict[str, Any]]:
    try:
        status = json.loads(content)
        version, is_finished = int(status["llmft_format"]), bool(status["finished"])
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{place} is damaged or not llmft's; name a run's save_folder.") from None
    if version > FORMAT_VERSION:
        raise ConfigError(f"{place} has format version {version}, from a newer llmft; upgrade llmft to read it.")
    return is_finished, status.get("best_step"), status.get("identity") or {}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
