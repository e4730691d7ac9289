"""Keeps tokenised datasets on disk, each in a folder that appears whole or not at all."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash

from llmft.data.store.dataset import ENTRY, TOKEN, Dataset, fingerprint_of
from llmft.data.tokenize.summary import Summary
from llmft.runtime import RunError, explained
from llmft.runtime.cache import cache_folder, has_expired, locked
from llmft.runtime.scratch import scratch_folder

_NOTES, _CHECKSUM = "summary.json", "checksum"
TOKENS, ENTRIES = "tokens.bin", "entries.bin"

Piece = tuple[bytes, bytes, Summary]
"""Some rows' tokens and entries, and their summary."""


def cached(key: str, make: Callable[[], Iterable[Piece]]) -> Dataset:
    """`key` must change with anything that `make` depends on. Of jobs that come together, one makes it."""
    folder = cache_folder("tokens") / key
    fix = "make room there, or set LLMFT_CACHE"
    with explained(f"cannot keep the tokens in {folder.parent}", fix, OSError, RunError):
        # First without the lock, so that the ranks check it side by side.
        if not _is_whole(folder):
            with locked(folder.with_suffix(".lock")):
                if not _is_whole(folder):
                    shutil.rmtree(folder, ignore_errors=True)
                    _remove_unused(folder.parent)
                    _write(folder, make)
        with contextlib.suppress(OSError):
            os.utime(folder)
        notes = json.loads((folder / _NOTES).read_bytes())
        entries = np.fromfile(folder / ENTRIES, ENTRY)
        tokens = np.memmap(folder / TOKENS, TOKEN, "r") if len(entries) else np.empty(0, TOKEN)
    for message in notes["warnings"]:
        warnings.warn(message, stacklevel=1)
    return Dataset.of_arrays(tokens, entries, Summary.from_json(notes["account"]), notes["fingerprint"])


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    digests = []
    for name in (TOKENS, ENTRIES, _NOTES):
        with (folder / name).open("rb") as file:
            digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())  # type: ignore[type-var]
    return " ".join(digests).encode()


def _write(folder: Path, make: Callable[[], Iterable[Piece]]) -> None:
    draft, summary = scratch_folder(folder.parent) / uuid.uuid4().hex, Summary()
    draft.mkdir()
    try:
        with (
            (draft / TOKENS).open("w+b") as tokens,
            (draft / ENTRIES).open("wb") as entries,
            warnings.catch_warnings(record=True, action="default") as caught,
        ):
            for more_tokens, more_entries, more_summary in make():
                tokens.write(more_tokens)
                entries.write(more_entries)
                summary.add(more_summary)
            tokens.seek(0)
            entries.flush()
            pieces = iter(functools.partial(tokens.read, 2**22), b"")
            notes = {
                "fingerprint": fingerprint_of(np.fromfile(draft / ENTRIES, ENTRY), pieces),
                "account": vars(summary),
                # So that a run which tokenises nothing is told too.
                "warnings": [str(warning.message) for warning in caught if warning.category is UserWarning],
            }
        (draft / _NOTES).write_text(json.dumps(notes, default=list))
        (draft / _CHECKSUM).write_bytes(_checksum(draft))
        try:
            draft.rename(folder)
        except OSError:
            if not _is_whole(folder):
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_unused(parent: Path) -> None:
    """A job that still maps one keeps its files until it ends."""
    for notes in parent.glob(f"*/{_NOTES}"):
        with contextlib.suppress(OSError):
            if has_expired(notes.parent):
                shutil.rmtree(notes.parent)
                notes.parent.with_suffix(".lock").unlink()
