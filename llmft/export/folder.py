"""The folder of an export, in which llmft replaces the files of its earlier export and no others."""

import contextlib
import json
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from llmft.checkpoint.manifest import Entry, entry_of
from llmft.runtime import explained, say
from llmft.storage.folders import Storage, files_in

MODEL_MARK, ADAPTER_MARK = "config.json", "adapter_config.json"
OVERRIDES = "config_overrides.json"
"""Beside an adapter, whose own format has no place for changes to the base's config."""
WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
RECORD, CARD = ".export.json", "README.md"
_NEEDED = re.compile(r"\.(json|safetensors|jinja|py|model)$")
_WEIGHT_FILE = re.compile(r"(adapter_model|model(-\d{5}-of-\d{5})?)\.safetensors")
_THREADS = 8


def is_model_file(name: str) -> bool:
    return name in (MODEL_MARK, ADAPTER_MARK, INDEX) or bool(_WEIGHT_FILE.fullmatch(name))


def overrides_in(adapter: Path) -> dict[str, Any]:
    """Without the choice of kernels, which could name code on the hub."""

    def harmless(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if "_implementation" not in key}

    if not (path := adapter / OVERRIDES).exists():
        return {}
    with explained(f"cannot read {path}", "export the adapter again", (OSError, ValueError, TypeError)):
        return dict(json.loads(path.read_bytes(), object_hook=harmless))


class ExportFolder:
    """`run` is the folder that keeps the record of what was written. Without one, `storage` must be empty."""

    def __init__(self, storage: Storage, run: Storage | None = None):
        self.storage, self._run = storage, run
        self._published: set[str] = set()
        self._finished: dict[str, Future[Entry | None]] = {}

    def __str__(self) -> str:
        return str(self.storage)

    def model_files(self) -> set[str]:
        """Those by which a model or an adapter is loaded from it, whoever wrote them."""
        return set(filter(is_model_file, self.storage.names()))

    def written_files(self) -> set[str] | None:
        """Those that llmft wrote, if that is known."""
        names = self._published or self._record()
        return None if names is None else self.storage.files() & set(names)

    def is_complete(self) -> bool:
        """Whether no file that loading needs is missing or empty."""
        if (record := self._record()) is not None:
            loaded = filter(_NEEDED.search, record)
            return all(self.storage.size(name) or self.storage.size(name) == record[name]["bytes"] for name in loaded)
        names = self.storage.names()
        needed = {ADAPTER_MARK, ADAPTER_WEIGHTS} if ADAPTER_MARK in names else {MODEL_MARK, WEIGHTS}
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            needed = {MODEL_MARK, *json.loads(self.storage.fetch(INDEX).read_bytes())["weight_map"].values()}
        return all(map(self.storage.size, needed))

    def is_whole(self) -> bool:
        """Whether the weights are those that were written, too. The small files are the user's to edit."""
        weights = {name: entry for name, entry in (self._record() or {}).items() if _WEIGHT_FILE.fullmatch(name)}
        with ThreadPoolExecutor(_THREADS) as threads:
            return self.is_complete() and all(threads.map(self._holds, weights, weights.values()))

    def finish(self, name: str) -> None:
        """Of a file of the draft. It is flushed and read for its checksum while the next one is made."""
        threads = ThreadPoolExecutor(2)
        # An upload would replace the earlier export's file.
        flush = threads.submit(self.storage.send, name) if self.storage.is_local else None
        self._finished[name] = threads.submit(self._entry_after, flush, self.storage.draft() / name)
        threads.shutdown(wait=False)

    def publish(self, mark: str) -> None:
        """Put the storage's draft in place of the earlier export."""
        self._published = set(files := files_in(self.storage.draft()))
        for name in files.keys() - self._finished.keys():
            self.finish(name)
        finished, self._finished = self._finished, {}
        entries = {name: entry for name in files if (entry := finished[name].result())}
        if self._run is not None:
            self._make_way(entries)
            self._run.put(RECORD, json.dumps(entries).encode())
        self.storage.commit(mark)

    def _entry_after(self, flush: Future[None] | None, path: Path) -> Entry | None:
        entry = None if self._run is None else entry_of(path)
        if flush is not None:
            flush.result()
        return entry

    def _make_way(self, entries: dict[str, Entry]) -> None:
        """A file that the user has written or edited is kept under another name, if it is in the way."""
        record, marks = self._record(), (MODEL_MARK, ADAPTER_MARK)
        rivals = self.model_files()
        # An export without a record is known by its card.
        has_our_card = (
            bool(self.storage.size(CARD)) and b", trained with llmft for " in self.storage.fetch(CARD).read_bytes()
        )
        for name in sorted({*rivals, *entries, *(record or ())}, key=lambda name: (name not in marks, name)):
            if self.storage.size(name) is None:
                continue
            if record is None:
                is_ours = has_our_card and (name == INDEX or bool(_WEIGHT_FILE.fullmatch(name)))
            else:
                is_ours = self._holds(name, record.get(name))
            if is_ours or self._holds(name, entries.get(name)):
                self.storage.delete(name)
            elif name in rivals or name in entries:
                say(f"{self}/{name} may hold changes of yours, and is kept as {self.storage.set_aside(name)}")

    def _holds(self, name: str, entry: Entry | None) -> bool:
        if entry is None or self.storage.size(name) != entry["bytes"]:
            return False
        # An object store checks its own content, and weights would take long to download.
        if _WEIGHT_FILE.fullmatch(name) and not self.storage.is_local:
            return True
        return entry_of(self.storage.fetch(name)) == entry

    def _record(self) -> dict[str, Entry] | None:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            if self._run is not None and RECORD in self._run.names():
                record = json.loads(self._run.fetch(RECORD).read_bytes())
                inside = (name for name in record if not name.startswith("/") and ".." not in name.split("/"))
                return {name: {key: record[name][key] for key in ("bytes", "sha256")} for name in inside}
        return None
