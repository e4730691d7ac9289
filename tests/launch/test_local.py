"""What `llmft train` does before it has started a rank."""

import os
import signal

import pytest
import yaml

from llmft.cli import train
from tests.support import jobs
from tests.support.ranks import run_ranks


@pytest.fixture
def config(tmp_path):
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(jobs.job_config(tmp_path, tmp_path / "no model")))
    return tmp_path / "train.yaml"


def warned_while_starting(*arguments):
    del os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]
    train.load_config = lambda *_, trains: signal.raise_signal(signal.SIGUSR1)
    return jobs._command_here("train", *arguments).returncode


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigusr1_before_the_ranks_start_is_not_lost(ranks, config):
    assert run_ranks(1, warned_while_starting, "-n", ranks, config, variables={"CUDA_VISIBLE_DEVICES": ""}) == [143]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"WORLD_SIZE": 2, "NODE_RANK": 2}, "smaller rank than the world_size(2)"), ({"MASTER_PORT": "any"}, "'any'")],
)
def test_a_schedulers_wrong_variables_get_one_message(variables, cause, config):
    result = jobs.command("train", config, variables=variables)

    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr
