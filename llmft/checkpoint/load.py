"""Finds a checkpoint, checks that it is whole, and reads from it."""

import errno
import hashlib
import json
import re
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from llmft.checkpoint.manifest import MANIFEST, STATE, DamagedCheckpoint, entry_of, read_manifest, saved_steps
from llmft.checkpoint.read_shards import INDEX, read_index, read_into
from llmft.checkpoint.tree import Tensors
from llmft.parallel import ranks
from llmft.runtime import ConfigError, first_line
from llmft.storage import open_storage
from llmft.storage.folders import Storage, storage_errors

_THREADS = 4


class Checkpoint:
    """Every rank must make it together. That checks every file, each on one rank, or raises `DamagedCheckpoint`."""

    def __init__(self, storage: Storage):
        self.storage = storage
        with ranks.together():
            self._entries = read_manifest(self._fetch(MANIFEST), str(storage))
            self._checked: set[Path] = set()
            # A run of neighbouring files, which are about those that this rank goes on to read.
            share = np.array_split(list(self._entries), ranks.world_size())[ranks.rank()]
            with ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(self.file, map(str, share)))
            self.state: dict[str, Any] = json.loads(self.file(STATE).read_bytes())
            self._index = self._read_index()
        self._checked.update(path for paths in ranks.gather(self._checked) for path in paths)

    def __str__(self) -> str:
        return str(self.storage)

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._entries, sort_keys=True).encode()).hexdigest()

    def names(self) -> Iterable[str]:
        return self._entries.keys()

    def file(self, name: str) -> Path:
        """A local path whose content has passed its checksum."""
        if name not in self._entries:
            raise DamagedCheckpoint(f"{self} is damaged: {MANIFEST} does not list {name}")
        path = self._fetch(name, check=True)
        self._checked.add(path)
        return path

    def layout(self, name: str) -> tuple[torch.Size, torch.dtype]:
        stored: Any = self._index.state_dict_metadata[name]
        return stored.size, stored.properties.dtype

    def read_into(self, targets: Tensors) -> None:
        read_into(targets, self._index, self.file)

    def _fetch(self, name: str, check: bool = False) -> Path:
        # Other failures, such as a store that is down, say nothing about the checkpoint and must not pass it over.
        with storage_errors(ConfigError, f"cannot read {self}/{name}", "make it readable, then run again"):
            try:
                path = self.storage.fetch(name)
                problem = self._mismatch(name, path) if check and path not in self._checked else None
            except FileNotFoundError:
                problem = "is missing"
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                problem = "cannot be read from the disk"
        if problem:
            raise DamagedCheckpoint(f"{self} is damaged: {name} {problem}")
        return path

    def _mismatch(self, name: str, path: Path) -> str | None:
        if (size := path.stat().st_size) != (expected := self._entries[name].get("bytes")):
            return f"has {size} bytes in place of {expected}"
        return None if entry_of(path) == self._entries[name] else "fails its checksum"

    def _read_index(self) -> Any:
        path = self.file(INDEX)
        try:
            return read_index(path)
        # Unpickling can raise anything.
        except Exception as error:
            raise DamagedCheckpoint(f"{self} is damaged: {INDEX} is refused, as {first_line(error)}") from None


def newest_whole(checkpoints: Storage, steps: list[int], fix: str) -> Checkpoint:
    """Every rank must call this, with the same `steps`, oldest first."""
    for step in reversed(steps):
        storage = checkpoints / f"ba{step}"
        try:
            return Checkpoint(storage)
        except DamagedCheckpoint as damage:
            if step == steps[0]:
                raise ConfigError(f"{damage}. No checkpoint in {checkpoints} is whole; {fix}.") from None
            warnings.warn(f"{damage}. Trying the one before.", stacklevel=1)
    raise ValueError("there are no steps to choose from")


def find_checkpoint(location: str, key: str) -> Checkpoint:
    """Every rank must call this. `location`, the value of `key`, is a checkpoint or a run's folder."""
    storage = open_storage(location)
    fix = "name a run's save_folder, or one of its checkpoints/ba<N> folders"
    with ranks.together(), storage_errors(ConfigError, f"{key}: cannot read {storage}", fix):
        names = storage.names()
        checkpoints = storage / "checkpoints" if "checkpoints" in names else storage
        steps = saved_steps(checkpoints)
    names, steps = ranks.from_rank_zero((names, steps))
    if steps:
        return newest_whole(checkpoints, steps, "restore one from a copy")
    if MANIFEST in names or (names and re.search(r"(^|/)ba\d+$", str(storage))):
        try:
            return Checkpoint(storage)
        except DamagedCheckpoint as damage:
            raise ConfigError(f"{key}: {damage}; name another checkpoint.") from None
    if "adapter_config.json" in names:
        raise ConfigError(f"{key}: {storage} is an adapter and no checkpoint; {fix}.")
    if "config.json" in names:
        raise ConfigError(
            f"{key}: {storage} is a Hugging Face model and no checkpoint; {fix}. "
            "To train from a model, name it in model.pretrained_model_name_or_path."
        )
    why = "" if names else ", which is empty or does not exist"
    raise ConfigError(f"{key}: there is no checkpoint in {storage}{why}; {fix}.")
