"""The real commands and the shipped YAMLs."""

import argparse
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from rich.console import Console

from llmft import ConfigError, cli, load_config
from llmft.objectives.choosing import OBJECTIVES
from llmft.training.callbacks.progress import Progress
from tests.objectives.test_equalities import save_another
from tests.support import ROOT
from tests.support.jobs import command, train, write_rows
from tests.support.models import CHATML, save_with_tokenizer

LLMFT = [sys.executable, "-m", "llmft"]
COMPOSER = [sys.executable, "-m", "composer"]
OFFLINE_CPU = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


def run(command, cwd=ROOT):
    # Read now, since each test has a reserved port of its own in there.
    return subprocess.run(command, cwd=cwd, env=os.environ | OFFLINE_CPU, capture_output=True, text=True)


@pytest.fixture
def project(tmp_path):
    """What `llmft init` writes, and the override that puts a tiny model in it."""
    with pytest.raises(SystemExit, match="0"):
        cli.main(["init", str(tmp_path / "project")])
    model = save_with_tokenizer("opt", tmp_path / "model")
    return tmp_path / "project", f"model.pretrained_model_name_or_path={model}"


FAMILIES = (
    {"gemma4": "gemma4_text", "gpt-oss": "gpt_oss", "qwen3.5": "qwen3_5_text"}
    | dict.fromkeys(["quickstart", "lora", "qlora", "dpo", "kto", "orpo", "simpo", "reward", "distill"], "llama")
    | {
        "grpo": "llama",
        "tasks": "llama",
        "offload": "opt",
        "nvme": "opt",
        "bert": "distilbert",
        "long": "qwen3",
        "classify": "distilbert",
    }
)


@pytest.mark.sweep(ci="llama")
@pytest.mark.parametrize("path", sorted((ROOT / "yamls").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_yaml_trains_a_tiny_model_of_its_family(path, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    family = FAMILIES.get(path.stem, path.stem)
    if family not in transformers.CONFIG_MAPPING or (family == "gpt_oss" and transformers.__version__ < "5"):
        pytest.skip("it is of the current stack")
    model = save_with_tokenizer(family, tmp_path / "model", CHATML if family == "llama" else None)

    files = [f"fsdp_config.offload_path={tmp_path}"] if path.stem == "nvme" else []
    files += [f"objective.teacher={save_another(tmp_path / 'teacher')}"] if path.stem == "distill" else []
    if path.stem == "grpo":
        rows = write_rows(tmp_path / "rows.jsonl", [{"question": "1 and 2?", "answer": "#### 3"}] * 4)
        source = f"{{path: {rows}, hf_name: null, hf_kwargs: null, split: null}}"
        files += [f"{key}.dataset={source}" for key in ("train_loader", "eval_tasks.0")]

    job = train(path, f"model.pretrained_model_name_or_path={model}", f"save_folder={tmp_path / 'run'}", *files)

    if path.stem == "grpo":
        assert {"reward_final_number", "eval_final_number"} <= {key for record in job.records for key in record}
    else:
        assert job.evaluations[-1]["eval_loss"] < job.evaluations[0]["eval_loss"]


@pytest.mark.sweep
def test_the_main_job_through_composers_launcher(project, tmp_path):
    result = run([*COMPOSER, "-n", "2", "train.py", "yamls/opt.yaml", project[1], f"save_folder={tmp_path / 'run'}"])

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Fast paths: packed") == result.stdout.count("step 24/24  loss") == 1
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [
        ".export.json",
        ".lock",
        "checkpoints",
        "config.yaml",
        "hf",
        "metrics.jsonl",
        "run.json",
        "starts.jsonl",
    ]


@pytest.mark.sweep
def test_init_then_train_on_two_ranks_with_overrides_intact(project):
    folder, model = project
    result = run([*LLMFT, "train", "-n", "2", "train.yaml", model, "run_name=~ $HOME 'x'"], folder)

    assert (result.returncode, result.stderr) == (0, "")
    assert load_config(folder / "runs/first/config.yaml").run_name == "~ $HOME 'x'"
    assert json.loads((folder / "runs/first/metrics.jsonl").read_text().splitlines()[1])["world_size"] == 2


@pytest.mark.sweep(quick="classify")
@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name != "sft"])
def test_each_objectives_project_is_inspected_planned_trained_and_reported(name, tmp_path, monkeypatch):
    assert command("init", tmp_path / "project", "--objective", name).returncode == 0
    monkeypatch.chdir(tmp_path / "project")
    model = save_with_tokenizer("llama", tmp_path / "model", CHATML)
    job = ["train.yaml", f"model.pretrained_model_name_or_path={model}", "max_duration=2ba"]
    job += [f"objective.teacher={save_another(tmp_path / 'teacher')}"] * (name == "distill")

    assert "96 kept" in command("inspect", *job).stdout
    assert "It fits" in command("plan", *job, "--gpu-memory", "8GiB").stdout
    assert len(train(*job).steps) == 2
    assert command("report", "runs/first").returncode == 0
    chart = {"classify": "F1 in evaluation", "distill": "Gradient norm", "grpo": "Reward in evaluation"}.get(
        name, "Reward margin in evaluation"
    )
    assert chart in Path("runs/first/report.html").read_text()
    assert f"objective.name: {name}" in Path("runs/first/hf/README.md").read_text()


def test_init_overwrites_nothing(project):
    (project[0] / "train.yaml").write_text("mine")
    result = run([*LLMFT, "init", project[0]])

    assert (result.returncode, (project[0] / "train.yaml").read_text()) == (2, "mine")
    assert "exists already" in result.stderr


@pytest.mark.parametrize("command", [[sys.executable, "train.py"], [*LLMFT, "train"]])
def test_a_wrong_config_is_one_line_and_status_2(command):
    result = run([*command, "yamls/opt.yaml", "sead=1"])

    assert (result.returncode, result.stderr) == (2, "error: sead: unknown key; did you mean seed?\n")


@pytest.mark.sweep
def test_a_model_out_of_reach_is_one_line_and_status_2_on_two_ranks(project):
    result = run(
        [*LLMFT, "train", "-n", "2", "train.yaml", "model.pretrained_model_name_or_path=nobody/nothing"], project[0]
    )

    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert "pass model.pretrained_model_name_or_path=DIR" in line


def test_more_ranks_than_gpus_are_refused_before_any_starts(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    arguments = argparse.Namespace(nproc=2, config=str(ROOT / "yamls/opt.yaml"), overrides=[])

    with pytest.raises(ConfigError, match=r"this node has 1 GPU\(s\) and each rank needs its own"):
        cli.train.run(arguments)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_loss_speed_and_time_left_with_escapes_only_on_a_terminal(is_terminal):
    output = io.StringIO()
    progress = Progress(
        11, Console(file=output, force_terminal=is_terminal, force_interactive=is_terminal, highlight=False, width=100)
    )
    progress.show({"step": 1, "loss": 2.5, "tokens": 12000, "tokens_per_second": 2000.0})
    progress.close(None, None)

    assert "step 1/11  loss 2.5000  2,000 tokens/s  0:01:00 left" in output.getvalue()
    assert ("\x1b" in output.getvalue()) == is_terminal
