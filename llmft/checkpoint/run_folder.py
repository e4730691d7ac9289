"""A run's folder, and the small files in it. Only rank 0 reads or writes these."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

from omegaconf import OmegaConf

from llmft.checkpoint.claim import lock_folder
from llmft.checkpoint.identity import Identity, changes
from llmft.checkpoint.locations import open_storage
from llmft.checkpoint.manifest import METRICS
from llmft.checkpoint.run_files import CONFIG, FORMAT_VERSION, SAMPLES, STARTS, STATUS
from llmft.checkpoint.storage import LocalStorage, storage_errors
from llmft.config import Config
from llmft.config.dump import dump_config
from llmft.errors import ConfigError, RunError
from llmft.scratch import scratch_folder

_EXPORT = "hf"


@dataclass
class Status:
    identity: Identity
    is_finished: bool
    has_export: bool
    stopped_early: bool = False
    best_step: int | None = None

    def has_result_of(self, identity: Identity) -> bool:
        lacks_export = "export.dtype" in identity and not self.has_export
        return self.is_finished and not lacks_export and not changes(self.identity, identity)


class RunFolder:
    def __init__(self, location: str):
        self.storage = open_storage(location)
        self.checkpoints = self.storage / "checkpoints"
        self.export = self.storage / _EXPORT
        self.path = self.storage.path if isinstance(self.storage, LocalStorage) else None
        """None in an object store."""
        # An object cannot be appended to, so it is uploaded from a local file now and then.
        self._metrics = ((self.path or scratch_folder()) / METRICS).absolute()
        self._lock: IO[str] | None = None
        self._samples: dict[int, dict[str, Any]] = {}

    def __str__(self) -> str:
        return str(self.storage)

    def claim(self) -> None:
        """Keep other jobs out until `close`, where a file system allows that."""
        if self.path is not None:
            self._lock = lock_folder(self.path)
            for folder in (self.path, self.path / "checkpoints"):
                LocalStorage(folder).clear_leftovers()

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def status(self) -> Status | None:
        """None in a folder where no run has started."""
        names = self.storage.names()
        if STATUS not in names:
            return None
        try:
            status = json.loads(self.storage.fetch(STATUS).read_bytes())
        except ValueError:
            status = None
        if not isinstance(status, dict) or status.get("llmft_format") != FORMAT_VERSION:
            raise ConfigError(f"save_folder: this llmft cannot read {self}/{STATUS}; name another folder.")
        outcome = status.get("stopped_early", False), status.get("best_step")
        return Status(status["identity"], status["finished"], _EXPORT in names, *outcome)

    def require_nothing_to_lose(self) -> None:
        if foreign := sorted(self.storage.names() & {CONFIG, METRICS, STARTS, SAMPLES, _EXPORT}):
            raise ConfigError(
                f"save_folder: {self}/{foreign[0]} is not from a run and would be lost; name another folder."
            )

    def start(self, config: Config | None, identity: Identity, metrics: bytes) -> None:
        """`metrics` are the lines up to the step that the run starts from."""
        with self._writing():
            self._write_status(identity, finished=False)
            if config is not None:
                self.storage.put(CONFIG, OmegaConf.to_yaml(dump_config(config)).encode())
            self.storage.put(METRICS, metrics)
            if self.path is None:
                self._metrics.write_bytes(metrics)

    def add_record(self, record: dict[str, Any]) -> None:
        with self._writing(), self._metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def add_start(self, start: dict[str, Any]) -> None:
        """The samples of steps that will be trained again go."""
        self._write_lines(STARTS, [*self._read_lines(STARTS), start])
        before = self._read_lines(SAMPLES)
        self._samples = {line["step"]: line for line in before if start["step"] and line["step"] <= start["step"]}
        if len(self._samples) != len(before):
            self._write_lines(SAMPLES, self._samples.values())

    def add_samples(self, step: int, samples: list[dict[str, str]]) -> None:
        self._samples[step] = {"step": step, "samples": samples}
        self._write_lines(SAMPLES, self._samples.values())

    def metrics(self) -> bytes:
        return self._metrics.read_bytes()

    def upload_metrics(self, metrics: bytes) -> None:
        if self.path is None:
            with self._writing():
                self.storage.put(METRICS, metrics)

    def finish(self, identity: Identity, stopped_early: bool = False, best_step: int | None = None) -> None:
        self.upload_metrics(self.metrics())
        with self._writing():
            self._write_status(identity, finished=True, stopped_early=stopped_early, best_step=best_step)

    def _read_lines(self, name: str) -> list[dict[str, Any]]:
        lines = []
        with self._writing():
            for line in self.storage.fetch(name).read_bytes().splitlines() if name in self.storage.names() else []:
                # These files only inform, so a damaged line must not hold up a run.
                with contextlib.suppress(ValueError):
                    lines.append(json.loads(line))
        return [line for line in lines if isinstance(line, dict) and isinstance(line.get("step"), int)]

    def _write_lines(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        with self._writing():
            self.storage.put(name, "".join(f"{json.dumps(line)}\n" for line in lines).encode())

    def _write_status(self, identity: Identity, **outcome: Any) -> None:
        status = {"llmft_format": FORMAT_VERSION, **outcome, "identity": identity}
        self.storage.put(STATUS, json.dumps(status).encode())

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return storage_errors(RunError, f"cannot write to {self}", "mend that and run the same command again")
