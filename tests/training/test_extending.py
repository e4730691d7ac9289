"""The examples of docs/extending.md, as they stand there, on two ranks and with a resume."""

import functools
import importlib
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import llmft
from tests.support import ROOT
from tests.support.jobs import LR, batches_of, export, job_config, token_rows, train
from tests.support.models import CHATML, save_with_tokenizer
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_steps, relative_distance
from tests.support.resuming import ProbedRecipe
from tests.training.test_recipe import focal

PAIRS = [{"prompt": "say", "chosen": "hello please", "rejected": "ab"}]
PAGE = (ROOT / "docs/extending.md").read_text()


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code, name in re.findall(r"```python\n(# (\w+\.py).*?)```", PAGE, re.DOTALL):
        Path(name).write_text(code)


def documented_recipe(config, stop_after):
    sys.path.insert(0, ".")
    return type("Both", (ProbedRecipe, importlib.import_module("my_train").MyRecipe), {})(config, stop_after)


@pytest.mark.ci
def test_an_objective_an_optimizer_and_a_callback_with_state(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"callbacks": {"my_callbacks.LongestExample": {}}}
    for stop_after in (2, None):
        recipe = functools.partial(documented_recipe, stop_after=stop_after)
        job = train(config, "model.name=my_project.FocalLM", ranks=2, recipe=recipe)

    model = load_plain(saved_model("llama"))
    plain_steps(model, batches_of(token_rows()), torch.optim.RAdam(model.parameters(), LR), token_losses=focal)
    longest, last = (max(len(row["input_ids"]) for row in rows) for rows in (token_rows(), token_rows()[-1:]))
    assert relative_distance(load_plain(job.folder / "hf").state_dict(), model.state_dict()) < 1e-5
    assert longest > last
    assert f"The longest example had {longest} tokens." in job.output


def test_the_pairwise_objective_learns_to_rank(tmp_path):
    config = job_config(tmp_path, save_with_tokenizer("llama", tmp_path / "model", CHATML), PAIRS)

    job = train(config, "objective={name: my_objective.Hinge, margin: 2}", "max_duration=12ba", "optimizer.lr=0.03")

    assert (job.steps[-1]["reward_accuracy"], job.steps[-1]["loss"] < job.steps[0]["loss"]) == (1, True)


def _by_hand(model, steps):
    sys.argv = ["by_hand.py", str(model), "rows.jsonl", f"{steps}ba"]
    return runpy.run_path("by_hand.py")["trainer"].state.timestamp.sample.value


@pytest.mark.ci
def test_a_hand_built_trainer_resumes_and_equals_the_plain_loop(saved_model, tmp_path):
    rows = token_rows(16)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert [run_ranks(2, _by_hand, saved_model("llama"), steps)[0] for steps in (3, 5)] == [24, 40]

    model = load_plain(saved_model("llama"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(5):
        optimizer.param_groups[0]["lr"] = 0.1 * min(1, step / 4)
        plain_steps(model, [rows[8 * (step % 2) :][:8]], optimizer, clip=1.0)
    assert export("runs/by-hand", "--out", "out") == 0
    assert relative_distance(load_plain("out").state_dict(), model.state_dict()) < 1e-5
    with pytest.raises(llmft.ConfigError, match=r"cannot resume .* differs in .*model"):
        train(job_config(tmp_path, saved_model("llama")), "save_folder=runs/by-hand")
