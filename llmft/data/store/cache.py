"""Keeps tokenised datasets on disk, each in a folder that appears whole or not at all."""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from llmft.data.store.arrays import ENTRIES, ENTRY, TOKENS, StoredSamples, fingerprint_of
from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.summary import Account
from llmft.runtime.errors import RunError
from llmft.runtime.scratch import scratch_folder

_SUMMARY, _CHECKSUM = "summary.json", "checksum"
_DAYS_UNUSED = 30

Piece = tuple[bytes, bytes, Account]
"""Some rows' tokens and entries, and their account."""


def cache_folder(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "llmft")
    folder = Path(os.environ.get("LLMFT_CACHE") or usual, name).expanduser()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    warnings.warn(f"cannot write to {folder}, so nothing is kept for the next run; set LLMFT_CACHE.", stacklevel=1)
    return scratch_folder()


def cached(key: str, make: Callable[[], Iterable[Piece]]) -> Dataset:
    """`key` must change with anything that `make` depends on. Of jobs that come together, one makes it."""
    folder = cache_folder("tokens") / key
    try:
        # First without the lock, so that the ranks check it side by side.
        if not _is_whole(folder):
            with _locked(folder.with_suffix(".lock")):
                if not _is_whole(folder):
                    shutil.rmtree(folder, ignore_errors=True)
                    _remove_unused(folder.parent)
                    _write(folder, make)
        with contextlib.suppress(OSError):
            os.utime(folder)
        summary = json.loads((folder / _SUMMARY).read_bytes())
        examples = StoredSamples.open(folder, summary["fingerprint"])
    except OSError as error:
        raise RunError(
            f"cannot keep the tokens in {folder.parent} ({error.strerror}); make room there, or set LLMFT_CACHE."
        ) from None
    for message in summary["warnings"]:
        warnings.warn(message, stacklevel=1)
    return Dataset(examples, Account.from_json(summary["account"]))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        # Where a file system has no locks, the work is done twice, which harms nothing.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    digests = []
    for name in (TOKENS, ENTRIES, _SUMMARY):
        with (folder / name).open("rb") as file:
            digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())  # type: ignore[type-var]
    return " ".join(digests).encode()


def _write(folder: Path, make: Callable[[], Iterable[Piece]]) -> None:
    draft, account = scratch_folder(folder.parent) / uuid.uuid4().hex, Account()
    draft.mkdir()
    try:
        with (
            (draft / TOKENS).open("w+b") as tokens,
            (draft / ENTRIES).open("wb") as entries,
            warnings.catch_warnings(record=True, action="default") as caught,
        ):
            for more_tokens, more_entries, more_account in make():
                tokens.write(more_tokens)
                entries.write(more_entries)
                account.add(more_account)
            for file in (tokens, entries):
                file.flush()
                os.fsync(file.fileno())
            tokens.seek(0)
            pieces = iter(functools.partial(tokens.read, 2**22), b"")
            summary = {
                "fingerprint": fingerprint_of(np.fromfile(draft / ENTRIES, ENTRY), pieces),
                "account": account.as_json(),
                # So that a run which tokenises nothing is told too.
                "warnings": [str(warning.message) for warning in caught if warning.category is UserWarning],
            }
        (draft / _SUMMARY).write_text(json.dumps(summary))
        (draft / _CHECKSUM).write_bytes(_checksum(draft))
        try:
            draft.rename(folder)
        except OSError:
            if not _is_whole(folder):
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def has_expired(entry: Path) -> bool:
    """Never true of what llmft has not named: the cache may be a folder with other uses."""
    is_ours = re.fullmatch(r"[0-9a-f]{32}(\.gz)?", entry.name) is not None
    return is_ours and time.time() - entry.stat().st_mtime > _DAYS_UNUSED * 24 * 3600


def _remove_unused(parent: Path) -> None:
    """A job that still maps one keeps its files until it ends."""
    for summary in parent.glob(f"*/{_SUMMARY}"):
        with contextlib.suppress(OSError):
            if has_expired(summary.parent):
                shutil.rmtree(summary.parent)
                summary.parent.with_suffix(".lock").unlink()
