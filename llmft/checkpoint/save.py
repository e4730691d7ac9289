"""Saves checkpoints: each rank writes its own shards, then rank 0 commits and prunes."""

import contextlib
import json
import shutil
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from llmft.checkpoint import manifest, write_shards
from llmft.checkpoint.staging import Staging
from llmft.checkpoint.tree import Tensors
from llmft.config.run_files import METRICS
from llmft.hardware.device_memory import host_memory_a_rank
from llmft.parallel import ranks
from llmft.runtime import RunError, say
from llmft.storage.folders import Storage, files_in, storage_errors

_FILES_AT_ONCE = 4
_HOST_MEMORY_SHARE = 0.8


@dataclass
class Contents:
    """Only rank 0's `state`, `metrics` and `model_files` are read."""

    step: int
    tensors: Tensors
    state: dict[str, Any]
    metrics: bytes
    model_files: Path | None
    best_step: int | None = None
    """Of an earlier checkpoint that must stay."""


class Home(Protocol):
    """A run's folder."""

    checkpoints: Storage

    def require_claim(self) -> None: ...

    def upload_metrics(self, metrics: bytes) -> None: ...


class Saver:
    """Every rank makes one and calls its methods together. `keep` is -1 to keep every checkpoint."""

    def __init__(self, folder: Home, keep: int, damaged: Collection[int] = (), may_stage: bool = True):
        self._folder = folder
        self._checkpoints = folder.checkpoints
        self._keep = keep
        self._may_stage = may_stage
        self._damaged = set(damaged)
        # Not the usual group: the save's thread would interleave with training.
        self._group = ranks.new_host_group()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._staging = Staging()
        self._planned: tuple[Any, write_shards.ShardPlan] | None = None
        self._has_said_why_blocking = False

    def prepare(self, tensors: Tensors) -> None:
        """Allocate the staged copy before any save needs it. A GPU waits while its memory is pinned, once a run."""
        parts = self._plan(tensors).parts(tensors)
        if self._can_stage(parts):
            self._pending = self._thread.submit(self._staging.allocate, parts)

    def save(self, contents: Contents, background: bool) -> None:
        self.wait()
        plan = self._plan(contents.tensors)
        parts = plan.parts(contents.tensors)
        if background and self._can_stage(parts):
            self._pending = self._thread.submit(self._write, contents, plan, self._staging.copy(parts))
        else:
            self._write(contents, plan, parts)

    def wait(self) -> None:
        """Until the save in the background is committed. Its failure is raised here."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def has_failed(self) -> bool:
        """A rank may call this alone."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def prune(self, newest: int, best: int | None) -> None:
        """For rank 0 alone."""
        self._damaged.discard(newest)
        try:
            whole = [
                step for step in manifest.saved_steps(self._checkpoints) if step <= newest and step not in self._damaged
            ]
            kept = whole if self._keep == -1 else whole[-self._keep :]
            for step in manifest.begun_steps(self._checkpoints):
                if step < newest and step not in kept and step != best:
                    self._remove(self._checkpoints / f"ba{step}")
        except OSError as error:
            warnings.warn(f"cannot delete old checkpoints in {self._checkpoints} ({error.strerror}).", stacklevel=1)

    def _remove(self, checkpoint: Storage) -> None:
        if foreign := manifest.foreign_files(checkpoint):
            warnings.warn(f"{checkpoint} is not deleted, because {foreign[0]} in it is not llmft's.", stacklevel=1)
        else:
            checkpoint.remove(manifest.MANIFEST)

    def _make_way(self, name: str) -> None:
        """For rank 0 alone. The step may have a damaged checkpoint already."""
        self._folder.require_claim()
        if manifest.foreign_files(self._checkpoints / name):
            say(f"{self._checkpoints}/{name} holds files of yours, and is kept as {self._checkpoints.set_aside(name)}")

    def _plan(self, tensors: Tensors) -> write_shards.ShardPlan:
        layout = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
        if ranks.largest(self._planned is None or self._planned[0] != layout):
            self._planned = layout, write_shards.plan_shards(tensors)
        assert self._planned is not None
        return self._planned[1]

    def _can_stage(self, parts: Tensors) -> bool:
        if not self._may_stage:
            return False
        needed = self._staging.bytes_missing(parts)
        is_short = ranks.largest(needed > 0 and needed > _host_memory_a_rank())
        if is_short and not self._has_said_why_blocking:
            self._has_said_why_blocking = True
            say("Host memory has no room for a copy of the state, so training waits for each checkpoint.")
        return not is_short

    def _write(self, contents: Contents, plan: write_shards.ShardPlan, parts: Tensors) -> None:
        storage = self._checkpoints / f"ba{contents.step}"
        try:
            with self._failing_together(storage):
                if ranks.rank() == 0:
                    self._make_way(f"ba{contents.step}")
            with self._failing_together(storage), ThreadPoolExecutor(_files_at_once()) as threads:
                written = list(threads.map(lambda file: _write_file(storage, file, parts), plan.files))
            by_rank = ranks.to_rank_zero(written, self._group)
            with self._failing_together(storage):
                if ranks.rank() == 0:
                    _commit(storage, contents, plan, [file for files in by_rank for file in files])
                    self.prune(contents.step, contents.best_step)
                    self._folder.upload_metrics(contents.metrics)
        except RunError:
            # Every rank has stopped writing by now.
            storage.discard_draft()
            raise

    @contextlib.contextmanager
    def _failing_together(self, storage: Storage) -> Iterator[None]:
        fix = "the checkpoints before it are unharmed, so mend that and run the same command again"
        with ranks.together(self._group), storage_errors(RunError, f"cannot save {storage}", fix):
            yield


def _host_memory_a_rank() -> float:
    return _HOST_MEMORY_SHARE * host_memory_a_rank()


def _files_at_once() -> int:
    # Writing straight from a GPU, torch holds a whole file's tensors on the host.
    return _FILES_AT_ONCE if _host_memory_a_rank() > 2 * _FILES_AT_ONCE * write_shards.FILE_BYTES else 1


_Written = tuple[str, manifest.Entry, list[Any]]


def _write_file(storage: Storage, file: Any, parts: Tensors) -> _Written:
    draft = storage.draft()
    results = write_shards.write_file(draft, file, parts)
    name = results[0].storage_data.relative_path
    entry = manifest.entry_of(draft / name)
    storage.send(name)
    return name, entry, results


def _commit(storage: Storage, contents: Contents, plan: write_shards.ShardPlan, written: list[_Written]) -> None:
    draft, entries = storage.draft(), {name: entry for name, entry, _ in written}
    assert plan.metadata is not None
    assert contents.model_files is not None
    write_shards.write_index(draft, plan.metadata, [result for _, _, results in written for result in results])
    (draft / manifest.STATE).write_text(json.dumps({"step": contents.step} | contents.state))
    (draft / METRICS).write_bytes(contents.metrics)
    shutil.copytree(contents.model_files, draft / manifest.MODEL_FILES, dirs_exist_ok=True)
    entries |= {name: manifest.entry_of(path) for name, path in files_in(draft).items() if name not in entries}
    manifest.write_manifest(draft, entries)
    storage.commit(manifest.MANIFEST)
