"""A small job for the launchers, whose pace a test controls, and its losses in one process."""

import contextlib
import json
import sys

import pytest
import yaml

from tests.support.jobs import job_config, train
from tests.support.network import Network

LAUNCH = [sys.executable, "-m", "llmft", "launch", "train.yaml"]
AWKWARD = """it's "two  words" $HOME ~ `id` $(id); a\\b %j é"""
STEPS = 12
_CALLBACK = """
import json, os, pathlib, time
import composer
from llmft.runtime.signals import stop_requests

class Gate(composer.Callback):
    '''Holds the step whose number is in the name of a file `hold<N>`, until a signal comes or the file goes.'''

    def __init__(self, text=None):
        pathlib.Path(f"text{os.environ['RANK']}").write_text(json.dumps(text))

    def batch_start(self, state, logger):
        step = int(state.timestamp.batch) + 1
        if os.path.exists(f"crash{os.environ['RANK']}"):
            raise KeyError("the cause")
        while os.path.exists(f"hold{step}") and not stop_requests:
            pathlib.Path(f"held{step}-{os.environ['RANK']}").touch()
            time.sleep(0.1)
"""


class Project:
    def __init__(self, folder, model):
        self.folder = folder
        folder.mkdir()
        self.config = job_config(folder, model) | {"max_duration": f"{STEPS}ba", "save_interval": "2ba"}
        (folder / "gate.py").write_text(_CALLBACK)
        (folder / "train.yaml").write_text(yaml.safe_dump(self.config | {"callbacks": {"gate:Gate": {}}}))

    def hold(self, step):
        (self.folder / f"hold{step}").touch()

    def release(self, step):
        (self.folder / f"hold{step}").unlink()

    def holds(self, step, ranks):
        return len(list(self.folder.glob(f"held{step}-*"))) == ranks

    def texts(self):
        """What each rank's callback was given."""
        return [json.loads(path.read_text()) for path in self.folder.glob("text*")]

    def checkpoints(self):
        return sorted(int(path.name[2:]) for path in self.folder.glob("run/checkpoints/ba*"))

    def steps(self):
        return [json.loads(line) for line in (self.folder / "run/metrics.jsonl").read_text().splitlines()]

    def assert_equals_one_process(self):
        alone = train(self.config, f"save_folder={self.folder.parent / 'alone'}").steps
        assert len(alone) == STEPS
        for key in ("loss", "grad_norm"):
            assert [step[key] for step in self.steps()] == pytest.approx([step[key] for step in alone], rel=2e-5)


@pytest.fixture
def project(tmp_path, saved_model):
    return Project(tmp_path / "it's a project", saved_model("llama"))


@pytest.fixture
def network(tmp_path_factory):
    with contextlib.closing(Network(tmp_path_factory.mktemp("net"))) as network:
        network.open()
        yield network
