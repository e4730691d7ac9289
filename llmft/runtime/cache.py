"""The folder in which llmft keeps what a later run can use again."""

import contextlib
import fcntl
import os
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from llmft.runtime.scratch import scratch_folder

_DAYS_UNUSED = 30


def cache_folder(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "llmft")
    folder = Path(os.environ.get("LLMFT_CACHE") or usual, name).expanduser()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    warnings.warn(f"cannot write to {folder}, so nothing is kept for the next run; set LLMFT_CACHE.", stacklevel=1)
    return scratch_folder()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        # Where a file system has no locks, the work is done twice, which harms nothing.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def has_expired(entry: Path) -> bool:
    """Never true of what llmft has not named: the cache may be a folder with other uses."""
    is_ours = re.fullmatch(r"[0-9a-f]{32}(\.gz)?", entry.name) is not None
    return is_ours and time.time() - entry.stat().st_mtime > _DAYS_UNUSED * 24 * 3600
