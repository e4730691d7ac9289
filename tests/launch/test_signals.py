"""Signals, crashes and kills, through the real launchers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import yaml

from tests.support import ROOT
from tests.support.jobs import job_config

pytestmark = pytest.mark.slow

LLMFT = [sys.executable, "-m", "llmft", "train", "-n", "2"]
COMPOSER = [sys.executable, "-m", "composer", "-n", "2", ROOT / "train.py"]
PYTHON = [sys.executable, ROOT / "train.py"]
CALLBACKS = """
import os, time
import composer

class Crash(composer.Callback):
    def batch_end(self, state, logger):
        if os.environ["RANK"] == "1":
            raise KeyError("the cause")

class Slow(composer.Callback):
    def batch_start(self, state, logger):
        if state.timestamp.batch == 1:
            time.sleep(35)
"""


class Job:
    def __init__(self, folder, command):
        self.run, self._output = folder / "run", folder / "output"
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text()

    def steps(self):
        metrics = self.run / "metrics.jsonl"
        return [json.loads(line)["step"] for line in metrics.read_text().splitlines()] if metrics.exists() else []

    def ranks(self):
        return sorted(psutil.Process(self.process.pid).children(), key=lambda rank: rank.environ()["RANK"])

    def once(self, condition):
        while not condition():
            assert self.process.poll() is None, self.output
            time.sleep(0.1)
        return self

    def assert_saved_its_last_step(self):
        assert self.process.wait(120) == 143, self.output
        assert [path.name for path in self.run.glob("checkpoints/*")] == [f"ba{self.steps()[-1]}"]
        assert f"Stopped after step {self.steps()[-1]}." in self.output


@pytest.fixture
def start(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"max_duration": "9999ep", "save_interval": "1h"}
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "mine.py").write_text(CALLBACKS)
    jobs = []

    def start(launcher, *overrides):
        jobs.append(Job(tmp_path, [*launcher, "train.yaml", *overrides]))
        return jobs[-1]

    yield start
    for job in jobs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.wait()


@pytest.mark.slow(ci="python SIGTERM")
@pytest.mark.parametrize(
    ("launcher", "send", "number"),
    [
        (LLMFT, os.killpg, signal.SIGINT),
        (COMPOSER, os.kill, signal.SIGINT),
        (COMPOSER, os.killpg, signal.SIGTERM),
        (PYTHON, os.kill, signal.SIGTERM),
    ],
    ids=["llmft group SIGINT", "composer SIGINT", "composer group SIGTERM", "python SIGTERM"],
)
def test_a_signal_saves_at_the_next_step_and_is_status_143(launcher, send, number, start):
    job = start(launcher)
    send(job.once(job.steps).process.pid, number)

    job.assert_saved_its_last_step()


def test_sigusr1_to_one_rank_stops_all(start):
    job = start(LLMFT)
    job.once(job.steps).ranks()[1].send_signal(signal.SIGUSR1)

    job.assert_saved_its_last_step()
    assert "error" not in job.output.lower()


def test_llmft_train_waits_beyond_the_launchers_30_seconds(start):
    job = start(LLMFT, "callbacks={mine.Slow: {}}")
    job.once(job.steps)
    time.sleep(1)
    job.process.terminate()

    job.assert_saved_its_last_step()


def test_a_second_ctrl_c_does_not_wait(start):
    job = start(LLMFT, "callbacks={mine.Slow: {}}")
    job.once(job.steps)
    for _ in range(2):
        time.sleep(1.5)
        os.killpg(job.process.pid, signal.SIGINT)

    assert job.process.wait(120) == 130
    assert not (job.run / "checkpoints").exists()


def test_a_signal_before_training_is_a_quiet_143(start):
    job = start(LLMFT)
    job.once(lambda: len(psutil.Process(job.process.pid).children()) == 2)
    time.sleep(1)
    job.process.terminate()

    assert (job.process.wait(120), job.output) == (143, "")


def test_no_rank_outlives_a_killed_launcher(start):
    job = start(COMPOSER)
    ranks = job.once(job.steps).ranks()
    job.process.kill()

    def is_running(rank):
        with contextlib.suppress(psutil.NoSuchProcess):
            return rank.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_running, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("launcher", [LLMFT, COMPOSER], ids=["llmft", "composer"])
def test_a_crash_on_another_rank_is_the_only_error_shown(launcher, start):
    job = start(launcher, "callbacks={mine.Crash: {}}")

    status = job.process.wait(120)

    assert status == 1 if launcher is LLMFT else status != 0
    assert "KeyError: 'the cause'" in job.output
    assert job.output.count("Traceback") == 1, job.output
    assert "Connection" not in job.output


def test_a_killed_rank_is_named(start):
    job = start(LLMFT)
    job.once(job.steps).ranks()[1].kill()

    assert job.process.wait(120) == 1
    assert job.output.endswith("error: rank 1 was killed by SIGKILL; the host may have run out of memory.\n")
    assert "Traceback" not in job.output


def test_a_run_that_is_killed_at_random_ends_as_the_unbroken_one():
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/kill_and_resume.py", "--kills", "4"], capture_output=True, text=True
    )

    assert result.returncode == 0, result.stdout + result.stderr
