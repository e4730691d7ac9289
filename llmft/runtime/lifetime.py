"""How a rank ends when its launcher or another rank has gone, so that the output shows the cause alone."""

import atexit
import os
import re
import signal
import sys
import threading
import time
from typing import NoReturn

import psutil

from llmft.runtime.signals import STOPPED, stop_requests

LOST_CONTACT = 75
# Composer's launcher sets these for each rank.
_LAUNCHER_VARIABLES = {"LOCAL_WORLD_SIZE", "NODE_RANK", "PYTHONUNBUFFERED", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}
_LOST_CONNECTION = re.compile(
    r"(gloo|nccl|c10d).*(connection (reset|closed)|broken pipe|remote process exited|ncclRemoteError)",
    re.IGNORECASE | re.DOTALL,
)
_SECONDS_FOR_THE_LAUNCHER, _SECONDS_TO_CLEAN_UP = 10, 20
_statuses: list[int] = []


def end_with_launcher() -> None:
    """A rank that outlived a killed launcher would hold its GPU and the run's folder."""
    if not os.environ.keys() >= _LAUNCHER_VARIABLES:
        return
    launcher = os.getppid()
    if launcher == 1 and not re.search("composer|llmft", " ".join(psutil.Process(1).cmdline())):
        os._exit(STOPPED)

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="launcher watch", daemon=True).start()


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


def end_without_abort() -> None:
    """Call this early, so that it acts after the other exit handlers.

    A gloo thread may still be freeing the last collective's tensors, and aborts the process if Python has shut down.
    """

    def last_handler() -> None:
        if _statuses:
            sys.stdout.flush()
            os._exit(_statuses[0])
        # After a finished run the user's program has the usual shutdown, so the threads get time instead.
        time.sleep(0.2)

    if _has_other_ranks():
        atexit.register(last_handler)


def exit_soon(status: int) -> NoReturn:
    """Exit, even if a library's clean-up waits for ranks that are stuck in a collective."""
    if _has_other_ranks():
        _statuses.append(status)
        timer = threading.Timer(_SECONDS_TO_CLEAN_UP, os._exit, [status])
        timer.daemon = True
        timer.start()
    sys.exit(status)


def _has_other_ranks() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"
