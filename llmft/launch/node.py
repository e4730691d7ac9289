"""What ssh starts on each host: runs `llmft train` there for as long as the other end is heard from.

The job arrives as JSON lines on standard input, so no shell reads an override and no `ps` shows a variable:
the settings, which this answers with a greeting; the node's place in the job; then signal numbers, with 0 as a pulse.
"""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import IO, Any

from llmft.runtime.lifetime import FAILED
from llmft.runtime.signals import STOP_SIGNALS, STOPPED

# Marks the one line that is no output. A login script may print others before it.
GREETING = "llmft-node-ready "
SECONDS_OF_SILENCE = 30
_SECONDS_TO_SAVE = 300


def main() -> int:
    messages: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(messages,), daemon=True).start()
    if (settings := messages.get()) is None:
        return FAILED
    os.environ.update(settings["variables"])
    address = os.environ["SSH_CONNECTION"].split()[2]
    greeting = {"address": address, "port": _free_port(), "ranks": settings["ranks"] or _count_gpus() or 1}
    print(GREETING + json.dumps(greeting), flush=True)
    while (place := messages.get()) == 0:
        pass
    if not isinstance(place, dict):
        return FAILED
    job = subprocess.Popen(
        [sys.executable, "-m", "llmft", "train", "--", *settings["arguments"]],
        env=os.environ | place,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    # As when the host shuts down: this process must stay, to report how the job ended.
    signal.signal(signal.SIGTERM, lambda number, frame: job.send_signal(number))
    relay = threading.Thread(target=_relay, args=(job.stdout,), daemon=True)
    relay.start()
    _obey(messages, job)
    relay.join(5)
    # A signal that came while Python was still starting.
    if -job.returncode in STOP_SIGNALS:
        return STOPPED
    return job.returncode if job.returncode >= 0 else 128 - job.returncode


def _listen(messages: queue.Queue[Any]) -> None:
    with contextlib.suppress(OSError, ValueError):
        for line in sys.stdin.buffer:
            messages.put(json.loads(line))
    messages.put(None)


def _obey(messages: queue.Queue[Any], job: subprocess.Popen[bytes]) -> None:
    """A node that is cut off ends by itself: it would hold its GPUs, and the run's folder against a restart."""
    deadline = time.monotonic() + SECONDS_OF_SILENCE
    while job.poll() is None:
        try:
            number = messages.get(timeout=0.1)
        except queue.Empty:
            if time.monotonic() > deadline:
                job.kill()
            continue
        deadline = time.monotonic() + (_SECONDS_TO_SAVE if number is None else SECONDS_OF_SILENCE)
        job.send_signal(signal.SIGTERM if number is None else number)


def _relay(output: IO[bytes]) -> None:
    """Reads on when the connection has closed, so that a rank that prints can still save."""
    for line in output:
        with contextlib.suppress(OSError):
            while line:
                line = line[os.write(1, line) :]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _count_gpus() -> int:
    # In a process of its own, so that this one stays small.
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command, stdin=subprocess.DEVNULL).split()[-1])


if __name__ == "__main__":
    # Not sys.exit, which aborts while a thread is reading standard input.
    os._exit(main())
