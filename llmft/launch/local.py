"""Runs Composer's launcher, passes signals on to its ranks, and reports the rank that failed first."""

import contextlib
import io
import logging
import re
import signal
import sys
import tempfile
from pathlib import Path
from types import FrameType

import psutil

from llmft.runtime import signals
from llmft.runtime.lifetime import FAILED, WRONG_INPUT

_FIRST_FAILURE = re.compile(r"Rank (\d+) crashed with exit code (-?\d+)")


def launch(arguments: list[str]) -> int:
    """The job's exit status."""
    from composer.cli import launcher

    # Left to itself, the launcher would kill the ranks 30 s after a signal. This way they take what their save takes.
    for number in signals.STOP_SIGNALS:
        signal.signal(number, _pass_on)
    report = io.StringIO()
    launcher.log.propagate = False
    launcher.log.addHandler(logging.StreamHandler(report))
    with tempfile.TemporaryDirectory() as logs:
        # A node's first rank writes straight to the terminal.
        sys.argv = ["composer", "--stderr", f"{logs}/{{rank}}", *arguments]
        with contextlib.redirect_stdout(io.StringIO()):
            lowest_ranks_status = launcher.main()
        if (failure := _FIRST_FAILURE.search(report.getvalue())) is None:
            return lowest_ranks_status and FAILED
        rank, status = map(int, failure.groups())
        if status == signals.STOPPED or -status in signals.STOP_SIGNALS:
            return signals.STOPPED
        if signal.SIGINT in signals.stop_requests.times and status in (128 + signal.SIGINT, -signal.SIGKILL):
            return 128 + signal.SIGINT
        # With the same status, the terminal has the same error already.
        if status != lowest_ranks_status and (log := Path(logs, str(rank))).exists():
            _show_log(rank, log.read_text(errors="replace"))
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
