"""What SIGTERM, SIGINT and SIGUSR1 do to a rank: ask it to stop, at once or at the next step. And a time limit."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

STOPPED = 143
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
# One Ctrl-C can arrive twice: from the terminal and from a launcher.
_SECONDS_OF_ECHO = 1


class Stopped(SystemExit):
    """Raised on every rank once the job has stopped for a signal."""

    def __init__(self) -> None:
        super().__init__(STOPPED)


class Requests:
    """The signals that a process has received."""

    def __init__(self) -> None:
        self.times: dict[int, float] = {}

    def __bool__(self) -> bool:
        return bool(self.times)

    def add(self, number: int) -> bool:
        """Whether this is a second Ctrl-C, from a user who will not wait."""
        first = self.times.setdefault(number, time.monotonic())
        return number == signal.SIGINT and time.monotonic() - first > _SECONDS_OF_ECHO


stop_requests = Requests()


def stop_at_once() -> None:
    """For when there is nothing to save. SIGUSR1 is an early warning, and still waits for a step."""
    signal.signal(signal.SIGTERM, _exit)
    signal.signal(signal.SIGINT, _exit)
    signal.signal(signal.SIGUSR1, _request_stop)


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def stop_between_steps() -> Iterator[None]:
    """Within this, a signal only goes into `stop_requests`."""
    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, _request_stop) for number in STOP_SIGNALS if may_handle}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def keeping_handlers() -> Iterator[None]:
    """Of the stop signals, and of those that are handled or ignored. Python does not see what C code does to them."""
    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in signal.valid_signals() if may_handle}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and (number in STOP_SIGNALS or handler != signal.SIG_DFL):
                signal.signal(number, handler)


def _exit(number: int, frame: FrameType | None) -> None:
    # Not an exception, which a library that is half imported may swallow or garble.
    os._exit(STOPPED)


def _request_stop(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and not stop_requests and os.environ.get("RANK", "0") == "0":
        # Not print, which may be what this signal has interrupted.
        os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop without saving.\n")
    if stop_requests.add(number):
        os._exit(128 + signal.SIGINT)


class OutOfTime(BaseException):
    """No `Exception`, which the work might catch."""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Only the main thread can be interrupted, and only while the program has no alarm of its own."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise OutOfTime

    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as undo:
        if seconds is not None and is_main and not any(signal.getitimer(signal.ITIMER_REAL)):
            undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, interrupt))
            undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
