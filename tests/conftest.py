import os
from pathlib import Path

# The process that ranks are forked from finds the tests only through the environment.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import functools
import shutil
import tempfile

import pytest
import torch

from tests.support.models import tiny_model
from tests.support.ports import reserved_port


def pytest_configure():
    # No test may reach a service or use someone's keys. Those of S3 name their own server on top of this.
    for name in [name for name in os.environ if name.startswith(("AWS_", "DATABRICKS_", "MLFLOW_", "WANDB_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        S3_ENDPOINT_URL="http://127.0.0.1:9",
        LLMFT_CACHE=tempfile.mkdtemp(prefix="llmft-tests-"),
        MLFLOW_DISABLE_TELEMETRY="true",
        WANDB_ERROR_REPORTING="false",
        WANDB_MODE="offline",
    )
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = os.path.join(os.environ["LLMFT_CACHE"], "wandb")
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Threads that spin while they wait would take the other workers' cores, here and in the commands a test starts.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_unconfigure():
    shutil.rmtree(os.environ["LLMFT_CACHE"], ignore_errors=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks as `quick` what has no other tier, and picks the cases that a `sweep` or `slow` mark names."""
    wanted, picked = set(), set()
    for item in items:
        marks = [mark for mark in item.iter_markers() if mark.name in ("ci", "sweep", "slow")]
        if not marks:
            item.add_marker("quick")
        for tier, case in (pair for mark in marks for pair in mark.kwargs.items()):
            wanted.add(pick := (item.function, tier, case))
            if pick not in picked and case in item.callspec.id:
                picked.add(pick)
                item.add_marker(tier)
    if wanted - picked and not any("::" in argument for argument in config.args):
        raise pytest.UsageError(f"these marks name no case of their test: {wanted - picked}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def launchers_port(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(reserved_port()))


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """The folder of a family's tiny model, which has no tokenizer."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family).save_pretrained(folder)
        return folder

    return save
