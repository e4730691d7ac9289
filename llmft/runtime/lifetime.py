"""How a process ends: with the documented status, and with output that shows the cause alone."""

import atexit
import contextlib
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import psutil

from llmft.runtime import signals
from llmft.runtime.errors import ConfigError, RunError, disk_problem
from llmft.runtime.redaction import redacted
from llmft.runtime.signals import STOPPED, stop_requests

FAILED, WRONG_INPUT, LOST_CONTACT = 1, 2, 75
# Composer's launcher sets these for each rank.
_LAUNCHER_VARIABLES = {"LOCAL_WORLD_SIZE", "NODE_RANK", "PYTHONUNBUFFERED", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}
LONE_RANK = dict.fromkeys([*_LAUNCHER_VARIABLES, "WORLD_SIZE"], "1") | dict.fromkeys(
    ["RANK", "LOCAL_RANK", "NODE_RANK"], "0"
)
_LOST_CONNECTION = re.compile(
    r"(gloo|nccl|c10d).*(connection (reset|closed)|broken pipe|remote process exited|ncclRemoteError)",
    re.IGNORECASE | re.DOTALL,
)
_SECONDS_FOR_THE_LAUNCHER, _SECONDS_TO_CLEAN_UP = 10, 20
_FULL_DISK = re.compile("No space left|quota exceeded|File too large|No usable temporary directory")


def end_with_launcher() -> None:
    """A rank that outlived a killed launcher would hold its GPU and the run's folder."""
    if not os.environ.keys() >= _LAUNCHER_VARIABLES:
        return
    launcher = os.getppid()
    if launcher == 1 and not re.search("composer|llmft", " ".join(psutil.Process(1).cmdline())):
        os._exit(STOPPED)
    end_with_parent(launcher)


def end_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()


def is_lost_contact(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_LOST_CONNECTION.search(f"{type(error).__name__} {error}"))


def end_as_bystander() -> NoReturn:
    """Wait for the launcher's SIGTERM. It then names the rank that failed first, and prints only that one's log."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # If that has come already, it may have been a scheduler's, and the save that it asked for has failed.
    time.sleep(1 if signal.SIGTERM in stop_requests.times else _SECONDS_FOR_THE_LAUNCHER)
    print(
        f"error: rank {os.environ.get('RANK')} has lost contact with another rank, and stops without saving; "
        "the cause is in the output of the rank that ended first.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(LOST_CONTACT)


@contextlib.contextmanager
def ending_promptly() -> Iterator[None]:
    """Enter this early, so that it acts after the other exit handlers. Those may wait for ranks that are stuck."""
    status: int | None = None

    def last_handler() -> None:
        # A gloo thread may still be freeing the last collective's tensors, and aborts if Python has shut down.
        if status is not None:
            sys.stdout.flush()
            os._exit(status)
        # After a finished run the user's program has the usual shutdown, so the threads get time instead.
        time.sleep(0.2)

    if has_other_ranks := os.environ.get("WORLD_SIZE", "1") != "1":
        atexit.register(last_handler)
    try:
        yield
    except SystemExit as end:
        signals.ignore_stop_signals()
        if has_other_ranks and isinstance(end.code, int):
            timer = threading.Timer(_SECONDS_TO_CLEAN_UP, os._exit, [status := end.code])
            timer.daemon = True
            timer.start()
        raise


def exit_for(error: Exception) -> NoReturn:
    # The launcher ends every rank once one has exited, which must not replace this status.
    signals.ignore_stop_signals()
    if isinstance(error, ConfigError | RunError):
        print(f"error: {error}", file=sys.stderr)
    elif _FULL_DISK.search(cause := disk_problem(error) or ""):
        places = "in TMPDIR, LLMFT_CACHE and the folder that is written to"
        print(f"error: a disk is full ({cause}); make room {places}, and run the command again.", file=sys.stderr)
    else:
        print(redacted("".join(traceback.format_exception(error))), end="", file=sys.stderr)
    sys.exit(WRONG_INPUT if isinstance(error, ConfigError) else FAILED)
