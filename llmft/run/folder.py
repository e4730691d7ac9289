"""A run's folder, and the small files in it. Only rank 0 reads or writes these."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

from omegaconf import OmegaConf

from llmft.checkpoint.manifest import saved_steps
from llmft.config import Config
from llmft.config.dump import dump_config
from llmft.config.run_files import (
    ANSWERS,
    CHECKPOINTS,
    CONFIG,
    EXPORT,
    FORMAT_VERSION,
    METRICS,
    SAMPLES,
    SMALL_FILES,
    STARTS,
    STATUS,
)
from llmft.export.folder import ExportFolder
from llmft.run.identity import Identity
from llmft.run.records import read_records
from llmft.runtime import ConfigError, RunError, redacted
from llmft.runtime.scratch import scratch_folder
from llmft.storage import open_storage
from llmft.storage.folders import LocalStorage, SharedFolder, storage_errors
from llmft.storage.lock import lock_folder


@dataclass
class Status:
    identity: Identity
    is_finished: bool
    stopped_early: bool = False
    best_step: int | None = None


class RunFolder:
    def __init__(self, location: str):
        self.storage = open_storage(location)
        self.checkpoints = self.storage / CHECKPOINTS
        self.path = self.storage.path if isinstance(self.storage, LocalStorage) else None
        """None in an object store."""
        self.export = ExportFolder(
            SharedFolder(self.path / EXPORT) if self.path else self.storage / EXPORT, self.storage
        )
        # An object cannot be appended to, so it is uploaded from a local file now and then.
        self._metrics = ((self.path or scratch_folder()) / METRICS).absolute()
        self._claim: Any = None
        self._samples: dict[int, dict[str, Any]] = {}

    def __str__(self) -> str:
        return str(self.storage)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Turns a failure to reach the folder, at start-up, into its message."""
        in_a_store = "check the bucket's name, the AWS credentials and, for a server of your own, S3_ENDPOINT_URL"
        fix = in_a_store if self.path is None else "name a folder that you can write to"
        return storage_errors(ConfigError, f"save_folder: cannot use {self}", fix)

    def claim(self) -> None:
        """Keep other jobs out until `close`, where the file system or the store allows that."""
        if self.path is not None:
            self._claim = lock_folder(self.path)
        else:
            # boto3 takes a while to import.
            from llmft.storage.lease import Lease

            self._claim = Lease(cast(Any, self.storage))
            # The job before may have written more while this one waited.
            self.storage.forget_copies()

    def require_claim(self) -> None:
        """Before other ranks write. A lease can pass to another job while this one is stalled."""
        if self._claim is not None and self.path is None:
            self._claim.require()

    def close(self) -> None:
        if self._claim is not None:
            self._claim.close()

    def status(self) -> Status | None:
        """None in a folder where no run has started, and where checkpoints make up for a damaged status."""
        if STATUS not in self.storage.names():
            return None
        version = FORMAT_VERSION
        with contextlib.suppress(ValueError, KeyError, TypeError):
            status = json.loads(self.storage.fetch(STATUS).read_bytes())
            if (version := int(status["llmft_format"])) == FORMAT_VERSION:
                outcome = status.get("stopped_early", False), status.get("best_step")
                return Status(dict(status["identity"]), status["finished"], *outcome)
        if version > FORMAT_VERSION:
            raise ConfigError(f"save_folder: {self}/{STATUS} is from a newer llmft; upgrade llmft to read it.")
        if not saved_steps(self.checkpoints):
            raise ConfigError(f"save_folder: {self}/{STATUS} is damaged or not llmft's; name another folder.")
        return None

    def require_nothing_to_lose(self) -> None:
        foreign = sorted(self.storage.names() & SMALL_FILES) or [EXPORT] * bool(self.export.model_files())
        if foreign:
            raise ConfigError(
                f"save_folder: {self}/{foreign[0]} is not from a run and would be lost; name another folder."
            )

    def start(self, config: Config | None, identity: Identity, metrics: bytes) -> None:
        """`metrics` are the lines up to the step that the run starts from."""
        with self._writing():
            for folder in (self.storage, self.checkpoints):
                if isinstance(folder, LocalStorage):
                    folder.clear_leftovers()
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
        self._write_lines(STARTS, [*self._read_lines(STARTS), redacted(start)])
        before = self._read_lines(SAMPLES)
        self._samples = {line["step"]: line for line in before if start["step"] and line["step"] <= start["step"]}
        if len(self._samples) != len(before):
            self._write_lines(SAMPLES, self._samples.values())

    def add_samples(self, step: int, samples: list[dict[str, str]]) -> None:
        self._samples[step] = {"step": step, "samples": samples}
        self._write_lines(SAMPLES, self._samples.values())

    def put_answers(self, label: str, step: int, lines: Iterable[dict[str, Any]]) -> None:
        content = "".join(f"{json.dumps(line, ensure_ascii=False, default=str)}\n" for line in lines)
        with self._writing():
            (self.storage / ANSWERS).put(f"{label}-ba{step}.jsonl", content.encode(errors="backslashreplace"))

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
        """These files only inform, so a damaged line must not hold up a run."""
        with self._writing():
            return read_records(self.storage.fetch(name).read_bytes())[0] if name in self.storage.names() else []

    def _write_lines(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        with self._writing():
            self.storage.put(name, "".join(f"{json.dumps(line)}\n" for line in lines).encode())

    def _write_status(self, identity: Identity, **outcome: Any) -> None:
        status = {"llmft_format": FORMAT_VERSION, **outcome, "identity": identity}
        self.storage.put(STATUS, json.dumps(status).encode())

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return storage_errors(RunError, f"cannot write to {self}", "mend that and run the same command again")
