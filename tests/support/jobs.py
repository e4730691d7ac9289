"""Runs the real `Recipe` on ranks, and compares it with the reference."""

import contextlib
import io
import json
import random
import subprocess
import types
from dataclasses import dataclass
from pathlib import Path

import composer
import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor

import llmft
from llmft import cli
from llmft.runtime.signals import Stopped
from tests.support.models import VOCAB_SIZE
from tests.support.ranks import run_ranks
from tests.support.reference import load_plain, plain_loss, plain_steps, relative_distance, unshifted_loss

LR = 0.05
# Neither 2 nor 3 divides a batch of 7, and the last batch, of one row, leaves ranks with nothing.
BATCH_SIZE, ROW_COUNT = 7, 15
# The rest of the fast paths holds modules, which cannot leave their rank.
_VERDICTS = ("layout", "fused_loss", "compiled", "description")


def token_rows(count=ROW_COUNT, seed=0, longest=40):
    """Rows of unequal length with unequal shares of targets."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        ids = [rng.randrange(3, VOCAB_SIZE) for _ in range(rng.randint(2, longest))]
        prompt = rng.randrange(len(ids))
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def job_config(folder, model_folder, rows=None):
    """Plain SGD in file order: unlike Adam, it shows a gradient of the wrong scale."""
    return {
        "model": {"pretrained_model_name_or_path": str(model_folder)},
        "train_loader": {
            "dataset": {"path": write_rows(folder / "train.jsonl", rows or token_rows()), "shuffle": False}
        },
        "global_train_batch_size": BATCH_SIZE,
        "optimizer": {"name": "sgd", "lr": LR},
        "scheduler": {"name": "constant"},
        "save_folder": str(folder / "run"),
    }


def whole(tensor):
    if isinstance(tensor, DTensor):
        tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return tensor.detach().cpu().clone()


class GradientRecorder(composer.Callback):
    def __init__(self):
        self.steps = []

    def after_train_batch(self, state, logger):
        weights = [(name, weight) for name, weight in state.model.model.named_parameters() if weight.requires_grad]
        self.steps.append({name: whole(torch.zeros_like(w) if w.grad is None else w.grad) for name, w in weights})


class RecordingRecipe(llmft.Recipe):
    def build_callbacks(self):
        self.recorder = GradientRecorder()
        return [*super().build_callbacks(), self.recorder]


@dataclass
class Job:
    folder: Path
    fast_paths: object
    gradients: list
    was_stopped: bool
    probe: object
    output: str

    @property
    def records(self):
        return self.lines("metrics.jsonl")

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    @property
    def steps(self):
        return [record for record in self.records if "loss" in record]

    @property
    def checkpoints(self):
        return sorted(path.name for path in self.folder.glob("checkpoints/*"))

    @property
    def evaluations(self):
        return [record for record in self.records if "eval_loss" in record]


def _train(recipe_class, config, overrides):
    was_stopped, output = False, io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            recipe = recipe_class(llmft.load_config(config, overrides))
            recipe.run()
    except Stopped:
        was_stopped = True
    recorded = recipe.recorder.steps if hasattr(recipe, "recorder") else None
    paths = getattr(recipe, "fast_paths", None)
    return Job(
        recipe.folder.path,
        paths and types.SimpleNamespace(**{name: getattr(paths, name) for name in _VERDICTS}),
        recorded,
        was_stopped,
        getattr(recipe, "probe", None),
        output.getvalue(),
    )


def train(config, *overrides, ranks=1, recipe=RecordingRecipe, **placement):
    return run_ranks(ranks, _train, recipe, config, overrides, **placement)[0]


def export_here(*arguments):
    """The exit status of `llmft export`."""
    with pytest.raises(SystemExit) as exit:
        cli.main(["export", *map(str, arguments)])
    return exit.value.code


def export(*arguments, **placement):
    return run_ranks(1, export_here, *arguments, **placement)[0]


def _command_here(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as exit:
        cli.main(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, exit.value.code, out.getvalue(), err.getvalue())


def command(*arguments, **placement):
    """`llmft` in a process of its own, without the seconds that importing takes."""
    return run_ranks(1, _command_here, *arguments, **placement)[0]


def batches_of(rows):
    return [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]


def assert_equals_plain_loop(job, model_folder, rows=None, auto_class=transformers.AutoModelForCausalLM):
    # In eval mode, RWKV would rescale its weights.
    model = load_plain(model_folder, auto_class).train()
    loss_of = plain_loss if auto_class is transformers.AutoModelForCausalLM else unshifted_loss
    optimizer = torch.optim.SGD(model.parameters(), LR)
    expected = plain_steps(model, batches_of(rows or token_rows()), optimizer, loss_of=loss_of)
    for record, gradients, plain in zip(job.steps, job.gradients, expected, strict=True):
        assert record["loss"] == pytest.approx(plain["loss"], rel=0, abs=1e-5)
        assert record["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-5)
        assert record["target_tokens"] == plain["target_tokens"]
        assert relative_distance(gradients, plain["gradients"]) < 1e-5
    assert relative_distance(load_plain(job.folder / "hf", auto_class).state_dict(), model.state_dict()) < 1e-5
