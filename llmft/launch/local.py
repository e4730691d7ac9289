"""Starts a node's ranks, passes signals on to them, and reports the rank that failed first."""

import contextlib
import io
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import FrameType

import psutil

from llmft.runtime import explained, signals
from llmft.runtime.lifetime import FAILED, LONE_RANK, WRONG_INPUT

_FIRST_FAILURE = re.compile(r"Rank (\d+) crashed with exit code (-?\d+)")
_VARIABLES = "WORLD_SIZE, LOCAL_WORLD_SIZE, NODE_RANK, MASTER_ADDR and MASTER_PORT"


def is_alone(nproc: int | None) -> bool:
    """Whether Composer's launcher would start a job of one rank."""
    if "WORLD_SIZE" in os.environ or "LOCAL_WORLD_SIZE" in os.environ:
        return False
    if nproc is None:
        import torch

        nproc = torch.cuda.device_count()
    return nproc <= 1


def launch_alone(arguments: list[str]) -> int:
    """Without Composer's launcher, which takes as long to import as the rank does."""
    # It came when there was no rank to pass it on to.
    if signals.stop_requests:
        return signals.STOPPED
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | LONE_RANK) as rank:
        for number in signals.STOP_SIGNALS:
            signal.signal(number, _pass_on)
    return rank.returncode and (_stopped(rank.returncode) or _failed(0, rank.returncode))


def launch(arguments: list[str]) -> int:
    """Through Composer's launcher. Returns the job's exit status."""
    from composer.cli import launcher

    # Left to itself, the launcher would kill the ranks 30 s after a signal. This way they take what their save takes.
    for number in signals.STOP_SIGNALS:
        signal.signal(number, _pass_on)
    if signals.stop_requests:
        return signals.STOPPED
    report = io.StringIO()
    launcher.log.propagate = False
    launcher.log.addHandler(logging.StreamHandler(report))
    with tempfile.TemporaryDirectory() as logs:
        # A node's first rank writes straight to the terminal.
        sys.argv = ["composer", "--stderr", f"{logs}/{{rank}}", *arguments]
        fix = "set them all for a job on several nodes, and none for a job on one"
        with contextlib.redirect_stdout(io.StringIO()), explained(f"{_VARIABLES} describe no job", fix, ValueError):
            lowest_ranks_status = launcher.main()
        if (failure := _FIRST_FAILURE.search(report.getvalue())) is None:
            return lowest_ranks_status and FAILED
        rank, status = map(int, failure.groups())
        if stopped := _stopped(status):
            return stopped
        # With the same status, the terminal has the same error already.
        if status != lowest_ranks_status and (log := Path(logs, str(rank))).exists():
            _show_log(rank, log.read_text(errors="replace"))
    return _failed(rank, status)


def _stopped(status: int) -> int | None:
    """The job's status, if a rank with this one was asked to end."""
    if status == signals.STOPPED or -status in signals.STOP_SIGNALS:
        return signals.STOPPED
    if signal.SIGINT in signals.stop_requests.times and status in (128 + signal.SIGINT, -signal.SIGKILL):
        return 128 + signal.SIGINT
    return None


def _failed(rank: int, status: int) -> int:
    if status < 0:
        hint = "; the host may have run out of memory" if status == -signal.SIGKILL else ""
        print(f"error: rank {rank} was killed by {signal.Signals(-status).name}{hint}.", file=sys.stderr)
    return WRONG_INPUT if status == WRONG_INPUT else FAILED


def _pass_on(number: int, frame: FrameType | None) -> None:
    is_impatient = signals.stop_requests.add(number)
    for rank in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.send_signal(signal.SIGKILL if is_impatient else number)


def _show_log(rank: int, text: str) -> None:
    if text:
        print(text if text.startswith("error: ") else f"Rank {rank} failed:\n{text}", end="", file=sys.stderr)
