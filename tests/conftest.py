import os
from pathlib import Path

# The process that ranks are forked from finds the tests only through the environment.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import functools

import pytest
import torch

from tests.support.models import tiny_model


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """The folder of a family's tiny model, which has no tokenizer."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family).save_pretrained(folder)
        return folder

    return save
