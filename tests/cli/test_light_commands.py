"""Commands that need no model import neither torch nor transformers, which take seconds."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.jobs import command, job_config

WRONG = [ROOT / "yamls/opt.yaml", "sead=1"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        pytest.param(["-m", "llmft", "--help"], 0, id="help"),
        pytest.param(["-m", "llmft", "schema"], 0, id="schema"),
        pytest.param(["-m", "llmft", "init", "project"], 0, id="init"),
        pytest.param(["-m", "llmft", "report", ROOT / "tests/stored/v1/run", "--out", "page.html"], 0, id="report"),
        pytest.param(["-m", "llmft", "train", *WRONG], 2, id="train"),
        pytest.param(["-m", "llmft", "inspect", *WRONG], 2, id="inspect"),
        pytest.param([ROOT / "train.py", *WRONG], 2, id="script"),
    ],
)
def test_no_heavy_library_is_imported(arguments, status, tmp_path):
    words = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert result.returncode == status, result.stderr
    assert ("sead" in result.stderr) == (status == 2)
    assert "llmft.config" in imported
    assert not imported & {"torch", "transformers"}


@pytest.mark.ci
def test_only_a_lone_rank_itself_imports_composer(saved_model, tmp_path):
    (tmp_path / "train.yaml").write_text(json.dumps(job_config(tmp_path, saved_model("llama"))))
    # The rank does not inherit -X.
    words = [sys.executable, "-X", "importtime", "-m", "llmft", "train", "-n", "1", "train.yaml"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert (tmp_path / "run/hf/config.json").exists()
    assert not re.search(r"\| +(composer|torch)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["train", "a.yaml", "--optimizer.lr", "hidden"],
            "--optimizer.lr: unknown option; write a setting as key=value",
        ),
        (["train", "a.yaml", "--token=hidden"], "--token: unknown option"),
        (["eval", "."], "run `llmft eval CONFIG --model .`"),
        (["report", "run", "--open"], "--open: unknown option; see `llmft report --help`"),
        (["generate", "run", "Who", "is", "hidden"], "llmft generate: 2 argument(s) too many; put quotes around"),
    ],
)
def test_a_stray_argument_gets_its_fix_and_no_value_is_repeated(arguments, message):
    result = command(*arguments)

    assert result.returncode == 2
    assert message in result.stderr
    assert "hidden" not in result.stderr


def test_the_bare_command_lists_its_subcommands():
    assert "generate" in command().stdout
