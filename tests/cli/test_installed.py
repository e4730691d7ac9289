"""llmft as users get it: installed outside the checkout, and with a real model."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.support import ROOT
from tests.support.models import save_with_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

UV = [sys.executable, "-m", "uv", "--no-config", "--quiet"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PATH": f"{os.environ['PATH']}:{Path(sys.executable).parent}"}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


def eval_losses(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["eval_loss"] for record in records if "eval_loss" in record]


@pytest.fixture
def venv(tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")


def wheel(venv):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", venv.parent, cwd=ROOT)
    return next(venv.parent.glob("*.whl"))


def git_url(venv):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


def install_current_stack(venv, source):
    """As the README says. uv, on the path, links the gigabytes of dependencies from its cache."""
    run(venv / "bin/pip", "install", "--quiet", "--no-deps", source, cwd=venv.parent)
    run(venv / "bin/llmft-install", cwd=venv.parent)
    assert [path.name for path in venv.glob("lib/*/site-packages/transformers-*")] == [
        f"transformers-{locked('transformers')}.dist-info"
    ]


def install_stock_stack(venv, source):
    run(*UV, "pip", "install", "--python", venv, source, cwd=venv.parent)


def locked(package):
    return re.search(rf"^{package}==(\S+)", (ROOT / "requirements.lock").read_text(), re.MULTILINE)[1]


@pytest.mark.slow(ci="wheel-install_current")
@pytest.mark.parametrize(
    ("source", "install"),
    [(wheel, install_current_stack), (git_url, install_current_stack), (wheel, install_stock_stack)],
)
def test_an_installed_package_runs_init_and_train_on_two_ranks(source, install, venv, tmp_path):
    install(venv, source(venv))
    model = save_with_tokenizer("opt", tmp_path / "model")
    # transformers 4 does not know the class name that transformers 5 saves.
    settings = json.loads((model / "tokenizer_config.json").read_text()) | {
        "tokenizer_class": "PreTrainedTokenizerFast"
    }
    (model / "tokenizer_config.json").write_text(json.dumps(settings))

    run(venv / "bin/llmft", "init", "project", cwd=tmp_path)
    run(
        venv / "bin/llmft",
        "train",
        "-n",
        "2",
        "train.yaml",
        f"model.pretrained_model_name_or_path={model}",
        cwd=tmp_path / "project",
    )

    before, after = eval_losses(tmp_path / "project/runs/first")
    assert after < before
    assert list(venv.glob("lib/*/site-packages/llmft/data/tokenize/chat/chatml.jinja"))
    assert [lock.read_text() for lock in venv.glob("lib/*/site-packages/llmft/requirements.lock")] == [
        (ROOT / "requirements.lock").read_text()
    ]


def test_the_demo_teaches_a_real_model_the_ticket_format(tmp_path):
    run(
        sys.executable,
        "-m",
        "composer",
        "train.py",
        "yamls/quickstart.yaml",
        f"save_folder={tmp_path / 'run'}",
        cwd=ROOT,
    )

    before, after = eval_losses(tmp_path / "run")
    chat = transformers.pipeline("text-generation", str(tmp_path / "run/hf"), device="cpu")
    [answer] = chat([{"role": "user", "content": "Two small teas to go, please."}], max_new_tokens=30, do_sample=False)
    assert after < before / 10
    assert answer["generated_text"][-1]["content"].startswith("TICKET 2 x tea")
