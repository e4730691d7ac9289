"""Makes sure that a folder on a file system is this job's alone, and that all its ranks see it."""

import contextlib
import errno
import fcntl
import os
import re
import socket
import time
import uuid
import warnings
from pathlib import Path
from typing import IO

from llmft.parallel import ranks
from llmft.runtime import ConfigError

# A network file system may show another node's new file late.
SECONDS_TO_SHOW = 15
LOCK = ".lock"


def lock_folder(folder: Path) -> IO[str]:
    """The lock lasts until the returned file is closed or the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / LOCK).open("a+", errors="replace")
    try:
        # Not flock, which a forked worker would keep after the job has died.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            with file:
                file.seek(0)
                holder = file.read().strip() or "just starting"
            raise ConfigError(
                f"save_folder: another job is running in {folder} ({holder}); stop it, or name another folder."
            ) from None
        warnings.warn(
            f"save_folder: {folder} cannot be locked, so a second job on it would go unnoticed.", stacklevel=1
        )
    file.seek(0)
    # Any other text is not ours to replace.
    if re.fullmatch(r"(process \d+ on .*\n)?", file.read()):
        file.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=file, flush=True)
    return file


def require_shared(folder: Path) -> None:
    """Every rank must call this, after rank 0 has made the folder."""
    probe = folder / f".probe-{ranks.from_rank_zero(uuid.uuid4().hex)}"
    with ranks.together():
        if ranks.rank() == 0:
            probe.touch()
    try:
        with ranks.together():
            if not _appears(probe):
                raise ConfigError(
                    f"save_folder: rank {ranks.rank()} on {socket.gethostname()} does not see rank 0's {folder}, so "
                    "checkpoints would be incomplete; name a folder that all nodes share, or s3://BUCKET/PATH."
                )
    finally:
        if ranks.rank() == 0:
            probe.unlink()


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + SECONDS_TO_SHOW
    while time.monotonic() < deadline:
        # Listing a folder makes NFS ask its server again.
        with contextlib.suppress(OSError):
            if path.name in os.listdir(path.parent):
                return True
        time.sleep(0.2)
    return False
