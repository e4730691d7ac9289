"""Runs a job on hosts that ssh reaches: all start together, stop together, and start again after a failure."""

import contextlib
import ipaddress
import math
import os
import re
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from llmft.launch.connection import LOST, Connection, show
from llmft.runtime import ConfigError, RunError, listed, signals
from llmft.runtime.lifetime import FAILED, WRONG_INPUT

_PASSED_ON = re.compile(r"(HF|AWS|NCCL|GLOO|TORCH|PYTORCH|LLMFT|WANDB|MLFLOW)_\w+|S3_ENDPOINT_URL|OMP_NUM_THREADS")
_SECONDS_TO_GREET, _SECONDS_TO_FOLLOW, _SECONDS_TO_DIE, _SECONDS_A_PULSE = 180, 40, 10, 2
_INTERRUPTED = 128 + signal.SIGINT


@dataclass(frozen=True)
class Job:
    hosts: list[str]
    ssh: list[str]
    arguments: list[str]
    variables: dict[str, str]
    ranks_per_node: int | None
    max_restarts: int


def variables_to_pass(named: Iterable[str]) -> dict[str, str]:
    """An ssh command gets none of this shell's variables by itself."""
    names = set(named)
    return {name: value for name, value in os.environ.items() if name in names or _PASSED_ON.fullmatch(name)}


class Supervisor:
    def __init__(self, job: Job):
        self._job = job
        self._requests = signals.Requests()
        self._unsent: list[int] = []
        self._next_pulse = 0.0

    def run(self) -> int:
        """The job's exit status."""
        for number in signals.STOP_SIGNALS:
            signal.signal(number, self._note)
        restarts = 0
        while True:
            with self._connected() as connections:
                if self._requests:
                    return signals.STOPPED
                nodes = self._arrived(connections, needs_all=restarts == 0)
                for node, place in zip(nodes, _places(nodes), strict=True):
                    node.send(place)
                status = self._watch(nodes)
            if status != FAILED or self._requests:
                return status
            if restarts == self._job.max_restarts:
                raise RunError(f"the job has failed, after {restarts} restart(s); the cause is in the output above.")
            restarts += 1
            show(f"Restart {restarts} of {self._job.max_restarts}, from the newest checkpoint if there is one.")

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._unsent.append(signal.SIGKILL if self._requests.add(number) else number)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[list[Connection]]:
        job = self._job
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(contextlib.closing(Connection(job.ssh, host))) for host in job.hosts]
            for connection in connections:
                connection.send({"arguments": job.arguments, "variables": job.variables, "ranks": job.ranks_per_node})
            deadline = time.monotonic() + _SECONDS_TO_GREET
            while time.monotonic() < deadline and not self._requests:
                if all(connection.greeting or connection.status is not None for connection in connections):
                    break
                time.sleep(0.1)
            yield connections

    def _arrived(self, connections: list[Connection], needs_all: bool) -> list[Connection]:
        nodes = [connection for connection in connections if connection.greeting and connection.status is None]
        absent = [connection for connection in connections if connection not in nodes]
        for connection in absent:
            connection.close()
        names = listed((connection.host for connection in absent), "and")
        if absent and (needs_all or not nodes):
            raise RunError(
                f"--hosts: llmft did not start on {names}; each host must let ssh in with no prompt, and have this "
                "working directory and this Python at the same paths."
            )
        if absent:
            show(f"Going on without {names}, where llmft did not start.")
        return nodes

    def _watch(self, nodes: list[Connection]) -> int:
        """Wait for all nodes to end. The first that fails gives the status, and the others are stopped."""
        running, cause, was_killed = list(nodes), None, False
        kill_at = give_up_at = math.inf
        statuses = []
        while running and time.monotonic() < give_up_at:
            for node in [node for node in running if node.status is not None]:
                running.remove(node)
                statuses.append(node.status)
                if cause is None and node.status not in (0, signals.STOPPED) and not was_killed:
                    cause = node.status
                    show(f"Lost {node.host}." if cause == LOST else f"{node.host} has failed with status {cause}.")
                # A node that has stopped for a signal before training leaves the others waiting too.
                if node.status != 0 and kill_at == math.inf:
                    self._unsent.append(signal.SIGTERM)
                    kill_at = time.monotonic() + _SECONDS_TO_FOLLOW
            if time.monotonic() > kill_at and not was_killed:
                self._unsent.append(signal.SIGKILL)
            while self._unsent:
                if (number := self._unsent.pop(0)) == signal.SIGKILL:
                    was_killed, give_up_at = True, time.monotonic() + _SECONDS_TO_DIE
                self._send(running, number)
            if time.monotonic() > self._next_pulse:
                self._send(running, 0)
            time.sleep(0.1)
        if was_killed and signal.SIGINT in self._requests.times:
            return _INTERRUPTED
        if WRONG_INPUT in statuses:
            return WRONG_INPUT
        if cause is not None or was_killed:
            return FAILED
        return signals.STOPPED if signals.STOPPED in statuses else 0

    def _send(self, nodes: list[Connection], number: int) -> None:
        self._next_pulse = time.monotonic() + _SECONDS_A_PULSE
        for node in nodes:
            node.send(int(number))


def _places(nodes: list[Connection]) -> Iterator[dict[str, str]]:
    """For each node, the variables that Composer's launcher reads."""
    greetings: list[dict[str, Any]] = [node.greeting or {} for node in nodes]
    is_local = [ipaddress.ip_address(greeting["address"]).is_loopback for greeting in greetings]
    if any(is_local) and not all(is_local):
        raise ConfigError(
            f"--hosts: {nodes[is_local.index(True)].host} is reached at a loopback address, where the other hosts "
            "cannot find it; name it by its address on their network."
        )
    ranks = [greeting["ranks"] for greeting in greetings]
    show(f"Starting {listed((f'{count} rank(s) on {n.host}' for n, count in zip(nodes, ranks, strict=True)), 'and')}.")
    for number, count in enumerate(ranks):
        place = {
            "WORLD_SIZE": sum(ranks),
            "LOCAL_WORLD_SIZE": count,
            "NODE_RANK": number,
            "BASE_RANK": sum(ranks[:number]),
            "MASTER_ADDR": greetings[0]["address"],
            "MASTER_PORT": greetings[0]["port"],
            "LLMFT_NODES": ",".join(node.host for node in nodes),
        }
        yield {name: str(value) for name, value in place.items()}
