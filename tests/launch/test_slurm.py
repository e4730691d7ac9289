"""`llmft launch --slurm` and scripts/train.sbatch, on a real Slurm of two nodes in network namespaces."""

# ruff: noqa: F811
import re

import pytest

from tests.support import ROOT
from tests.support.launched import AWKWARD, LAUNCH, network, project  # noqa: F401
from tests.support.network import start_slurm, wait_for

pytestmark = pytest.mark.slow

PLAIN_SCRIPT = ROOT / "scripts" / "train.sbatch"


class Submitted:
    def __init__(self, network, project, *command):
        self._network, self._project = network, project
        start_slurm(network)
        self.id = re.search(r"job (\d+)", self.run(*command))[1]

    def run(self, *command):
        result = self._network.run("login", *command, cwd=self._project.folder)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def field(self, name):
        return re.search(rf"\b{name}=(.*?)( \w+=|\s*$)", self.run("scontrol", "show", "job", self.id), re.MULTILINE)[1]

    def log(self):
        return "".join(path.read_text() for path in self._project.folder.glob(f"*-{self.id}.log"))

    def wait_at(self, step):
        wait_for(lambda: self._project.holds(step, 2) or self.field("JobState") == "FAILED", 150, self.log)
        assert self.field("JobState") == "RUNNING", self.log()

    def wait_until(self, state):
        wait_for(lambda: self.field("JobState") in (state, "FAILED"), 150, self.log)
        assert self.field("JobState") == state, self.log()


@pytest.mark.ci
def test_a_job_saves_before_its_time_limit_is_requeued_and_finishes(network, project):
    project.hold(3)
    options = ["--nodes", "2", "--save-seconds", "300", "--sbatch", "time=20", "--sbatch", f"comment={AWKWARD} #"]
    job = Submitted(network, project, *LAUNCH, "--slurm", *options, f"callbacks.gate:Gate.text={AWKWARD}")
    job.wait_at(3)

    job.run("scontrol", "update", f"job={job.id}", "TimeLimit=5")

    job.wait_until("PENDING")
    job.run("scontrol", "update", f"job={job.id}", "TimeLimit=20")
    assert project.checkpoints()[-1] == 3
    project.release(3)
    job.wait_until("COMPLETED")
    assert job.field("Restarts") == "1"
    assert job.field("Comment") == f"{AWKWARD} #"
    assert re.search(r"Stopped after step 3\..*Resuming from .*ba3.*Done", job.log(), re.DOTALL)
    assert {step["world_size"] for step in project.steps()} == {2}
    assert project.texts() == [AWKWARD] * 2
    project.assert_equals_one_process()


def test_the_plain_script_saves_when_preempted_and_stays_away_when_cancelled(network, project):
    project.hold(3)
    project.hold(5)
    job = Submitted(network, project, "sbatch", PLAIN_SCRIPT, "train.yaml", f"callbacks.gate:Gate.text={AWKWARD}")
    job.wait_at(3)

    job.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")

    job.wait_until("PENDING")
    assert project.checkpoints()[-1] == 3, job.log()
    project.release(3)
    job.wait_at(5)

    job.run("scancel", job.id)

    job.wait_until("CANCELLED")
    assert project.checkpoints()[-1] == 5, job.log()
    assert job.field("Restarts") == "1"
    assert project.texts() == [AWKWARD] * 2
