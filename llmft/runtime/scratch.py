"""A process's temporary folder. One that a killed process left behind is deleted by the next."""

import atexit
import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX = "llmft-scratch-"


@functools.cache
def scratch_folder(parent: Path | None = None) -> Path:
    for lock in (parent or Path(tempfile.gettempdir())).glob(f"{_PREFIX}*/lock"):
        with contextlib.suppress(OSError), lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # Held until the process ends, and named only once it is held.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder / "new", os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
        (folder / "new").rename(folder / "lock")
    return folder
