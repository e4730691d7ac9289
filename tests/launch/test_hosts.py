"""`llmft launch --hosts`, on two hosts in network namespaces, through a real sshd."""

# ruff: noqa: F811
import os
import signal

import psutil
import pytest

from tests.support.launched import AWKWARD, LAUNCH, network, project  # noqa: F401
from tests.support.network import NODES, start_sshd, wait_for

pytestmark = pytest.mark.slow


class Launched:
    def __init__(self, network, project, *arguments, variables=None):
        self.network, self.project, self._log = network, project, project.folder / "output"
        command = [*LAUNCH, "--hosts", ",".join(NODES), "--ssh", start_sshd(network), *arguments]
        self.process = network.start("login", *command, log=self._log, cwd=project.folder, variables=variables)

    def output(self):
        return self._log.read_text()

    def wait_at(self, step, ranks):
        wait_for(lambda: self.project.holds(step, ranks) or self.process.poll() is not None, 200, self.output)
        assert self.process.poll() is None, self.output()

    def assert_ends(self, status):
        assert self.process.wait(250) == status, self.output()
        wait_for(lambda: not self.left_over(), 10, self.left_over)

    def left_over(self):
        pids = {pid for node in NODES for pid in self.network.pids(node)}
        processes = [process.info for process in psutil.process_iter(["pid", "name"]) if process.pid in pids]
        return [process for process in processes if process["name"].startswith("python")]


@pytest.fixture
def launch(network, project):
    return lambda *arguments, **more: Launched(network, project, *arguments, **more)


@pytest.mark.parametrize(
    ("strategy", "lost", "left"), [("FULL_SHARD", "alpha", "beta"), ("HYBRID_SHARD", "beta", "alpha")]
)
def test_two_nodes_lose_one_and_finish_with_the_losses_of_one_process(launch, project, strategy, lost, left):
    if strategy == "HYBRID_SHARD" and pytest.importorskip("torch").__version__ < "2.8":
        pytest.skip("the stock stack has no HYBRID_SHARD on a CPU")
    project.hold(6)
    job = launch("-n", "2", f"fsdp_config.sharding_strategy={strategy}", f"callbacks.gate:Gate.text={AWKWARD}")
    job.wait_at(6, ranks=4)
    wait_for(lambda: 4 in project.checkpoints(), 30, job.output)

    job.network.kill(lost)
    project.release(6)

    job.assert_ends(0)
    assert f"Lost {lost}." in job.output()
    assert f"Going on without {lost}" in job.output()
    assert f"[{left}] Resuming from" in job.output()
    assert [step["world_size"] for step in project.steps()] == [4] * 4 + [2] * 8
    assert project.texts() == [AWKWARD] * 4
    project.assert_equals_one_process()


@pytest.mark.ci
def test_ctrl_c_saves_and_stops_all_nodes_and_a_secret_is_on_no_command_line(launch, project):
    project.hold(3)
    job = launch("callbacks.gate:Gate.text=${oc.env:MY_SECRET}", variables={"MY_SECRET": "not-for-the-log"})
    job.wait_at(3, ranks=2)
    pids = [pid for host in ("login", *NODES) for pid in job.network.pids(host)]
    commands = [" ".join(psutil.Process(pid).cmdline()) for pid in pids]

    os.killpg(job.process.pid, signal.SIGINT)

    job.assert_ends(143)
    assert project.checkpoints()[-1] == 3
    assert project.texts() == ["not-for-the-log"] * 2
    assert "not-for-the-log" not in job.output() + " ".join(commands)


def test_the_nodes_save_and_end_when_the_launching_process_is_killed(launch, project):
    project.hold(3)
    job = launch("-n", "1")
    job.wait_at(3, ranks=2)

    job.network.kill("login")

    wait_for(lambda: not job.left_over(), 40, job.left_over)
    assert project.checkpoints()[-1] == 3


def test_a_crash_on_one_node_stops_all_and_restarts_are_bounded(launch, project):
    (project.folder / "crash1").touch()

    job = launch("-n", "1", "--max-restarts", "1")

    job.assert_ends(1)
    assert job.output().count("[beta] KeyError: 'the cause'") == 2
    assert "error: the job has failed, after 1 restart(s)" in job.output()


def test_a_node_whose_config_differs_is_named_and_there_is_no_restart(launch):
    # Each host has its own value of this variable.
    job = launch("-n", "1", "run_name=${oc.env:SSH_CONNECTION,none}")

    job.assert_ends(2)
    assert "[alpha] error: node 1 (beta) differs from node 0 (alpha) in run_name" in job.output()
    assert "Restart" not in job.output()


def test_a_host_that_cannot_be_reached_is_named_and_nothing_starts(launch, network, project):
    network.ip("login", "link set beta down")

    job = launch("-n", "1")

    job.assert_ends(1)
    assert "error: --hosts: llmft did not start on beta;" in job.output()
    assert not (project.folder / "run").exists()
