"""This end of the ssh connection to one host's `node.py`."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from llmft.launch.node import GREETING, SECONDS_OF_SILENCE

# What ssh exits with when the connection has failed, or the command was killed.
LOST = 255
# A silent host is given up only after it has given up itself. The user's own options come first, and so win.
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    f"ServerAliveInterval={SECONDS_OF_SILENCE // 3}",
    "ServerAliveCountMax=3",
)
_printing = threading.Lock()


def ssh_command(ssh: Sequence[str], host: str) -> list[str]:
    """The host has this Python and this working directory, at the same paths."""
    path = [f"PYTHONPATH={os.environ['PYTHONPATH']}"] if os.environ.get("PYTHONPATH") else []
    node = shlex.join(["env", *path, sys.executable, "-m", "llmft.launch.node"])
    options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
    return [*ssh, "-T", *options, "--", host, f"cd {shlex.quote(os.getcwd())} && exec {node}"]


def show(line: str) -> None:
    # A closed pipe, as after `| head`, must not keep the hosts' output from being read.
    with _printing, contextlib.suppress(OSError):
        print(line, flush=True)


class Connection:
    def __init__(self, ssh: Sequence[str], host: str):
        self.host = host
        self.greeting: dict[str, Any] | None = None
        self._process = subprocess.Popen(
            ssh_command(ssh, host),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C must reach the ranks as a request to save, and not end ssh.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def status(self) -> int | None:
        status = self._process.poll()
        return LOST if status is not None and status < 0 else status

    def send(self, message: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def close(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._process.terminate()
        self._process.wait()
        self._reader.join(2)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for data in output:
                # Of a progress bar, only its last state.
                line = data.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
                if self.greeting is None and GREETING in line:
                    self.greeting = json.loads(line.partition(GREETING)[2])
                else:
                    show(f"[{self.host}] {line}")
