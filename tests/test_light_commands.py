"""Commands that need no model import neither torch nor transformers, which take seconds."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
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
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert result.returncode == status, result.stderr
    assert ("sead" in result.stderr) == (status == 2)
    assert "llmft.config" in imported
    assert not imported & {"torch", "transformers"}
