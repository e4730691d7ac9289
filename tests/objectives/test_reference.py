"""The reference is the model as the run started, is computed once, and is kept with the run."""

import contextlib
import json
import math
import shutil
import signal

import pytest
import torch

import llmft
from llmft.other_models import reference
from llmft.parallel import ranks
from llmft.runtime import signals
from tests.model.lora.test_first_adapter import plain_adapter
from tests.objectives.test_equalities import config_for, rows_for, save_another
from tests.support import faults
from tests.support.jobs import job_config, train, write_rows
from tests.support.objectives import pairs
from tests.support.resuming import ProbedRecipe, assert_same_records, train_until
from tests.support.shards import command, with_data, write_mds


def assert_same_losses(job, expected):
    """Where the model is its reference, rounding decides the accuracy."""
    keys = ("step", "loss", "eval_loss", "logp_chosen", "grad_norm", "tokens")
    assert_same_records(
        *([{key: line[key] for key in keys if key in line} for line in each.records] for each in (job, expected)), 1e-4
    )


@pytest.fixture
def config(source, tmp_path):
    return config_for(tmp_path, source, {"name": "dpo", "beta": 0.5})


@pytest.fixture(params=["source", "adapter", "checkpoint"])
def second_stage(request, config, source, tmp_path):
    if request.param == "adapter":
        config["model"]["pretrained_lora_id_or_path"] = str(plain_adapter(source, tmp_path / "adapter"))
    if request.param == "checkpoint":
        (first := tmp_path / "first").mkdir()
        folder = train(job_config(first, source, rows_for("distill"))).folder
        config |= {"load_path": str(folder), "load_weights_only": True}
    return config


@pytest.mark.sweep(ci="checkpoint")
def test_rows_that_a_resume_is_the_first_to_reach_are_compared_with_the_runs_first_weights(second_stage, tmp_path):
    unbroken = train(second_stage, f"save_folder={tmp_path / 'unbroken'}")
    short = train(second_stage, "max_duration=1ba", "eval_loader=null", ranks=2)
    job = train(second_stage | {"load_path": None, "load_weights_only": False}, ranks=3)

    assert short.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert "Reference: 1 batch(es)" in short.output
    assert "Reference: 5 batch(es)" in job.output
    assert_same_losses(job, unbroken)


@pytest.mark.sweep
@pytest.mark.parametrize("second_stage", ["checkpoint"], indirect=True)
def test_the_first_weights_are_needed_only_for_new_rows(second_stage, tmp_path):
    train(second_stage, "max_duration=3ba")
    shutil.rmtree(second_stage["load_path"])
    again = train(second_stage, "max_duration=2ep")
    write_rows(tmp_path / "eval.jsonl", pairs(seed=5))

    assert "Reference:" not in again.output
    with pytest.raises(llmft.ConfigError, match=r"objective\.reference: this run has new rows .* no longer holds them"):
        train(second_stage, "max_duration=3ep")


class FailsInTheThirdStep(ProbedRecipe):
    def build_fast_paths(self, model, plan):
        reference._SECONDS_BETWEEN_PARTS, read, calls = -1, model.read, iter(range(2))
        model.read = lambda *arguments: read(*arguments) if next(calls, None) is not None else 1 / 0
        return super().build_fast_paths(model, plan)


class WarnedOnItsLastRank(ProbedRecipe):
    def build_fast_paths(self, model, plan):
        if ranks.rank() == ranks.world_size() - 1:
            signals.stop_requests.add(signal.SIGUSR1)
        return super().build_fast_paths(model, plan)


def test_a_warning_of_the_time_limit_stops_the_pass_and_keeps_its_values(config):
    stopped = train(config, ranks=2, recipe=WarnedOnItsLastRank)
    job = train(config)

    assert stopped.was_stopped
    assert "Reference:" not in stopped.output
    assert "Reference: 5 batch(es)" in job.output
    assert job.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.sweep
def test_the_pass_resumes_and_a_damaged_part_is_computed_again(config, tmp_path):
    unbroken = train(config, f"save_folder={tmp_path / 'unbroken'}")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        train(config, recipe=FailsInTheThirdStep)
    first = train_until(1, config, ranks=2)
    [part] = (tmp_path / "run/reference").glob("*-1.npz")
    part.write_bytes(part.read_bytes()[:-9])
    job = train(config)

    assert "Reference: 4 batch(es)" in first.output
    assert "Reference:" in job.output
    assert_same_losses(job, unbroken)


@pytest.mark.sweep(ci="dpo")
@pytest.mark.parametrize("name", ["dpo", "kto", "reward"])
def test_prepared_shards_and_shards_of_rows_give_the_files_result(name, source, tmp_path):
    config = config_for(tmp_path, source, {"name": name})
    assert command("prepare", config, "--out", tmp_path / "prepared")[0] == 0
    rows = [{"margin": 0.0} | row if name == "reward" else row for row in rows_for(name)]
    rows = [{key: str(value) for key, value in row.items()} for row in rows]
    expected = train(config)

    for folder in (str(tmp_path / "prepared"), write_mds(tmp_path / "rows", rows, dict.fromkeys(rows[0], "str"))):
        in_shards = with_data(config, local=folder, shuffle=False) | {"save_folder": f"{folder}-run"}
        assert_same_losses(train(in_shards, ranks=2), expected)
    with pytest.raises(llmft.ConfigError, match=r"these shards hold .*, and the objective needs supervised rows"):
        train(with_data(config, local=str(tmp_path / "prepared")) | {"objective": {}, "eval_loader": None})


class Slic(llmft.PairObjective):
    def pair_losses(self, chosen, rejected):
        return torch.relu(1 - 0.5 * (chosen.logp - chosen.reference_logp - rejected.logp + rejected.reference_logp))


def test_a_pair_objective_of_ones_own_needs_only_its_losses(config, tmp_path):
    ours = train(config | {"objective": {"name": f"{__name__}.Slic"}}, "keep_best=true", "samples.prompts=1")

    assert_same_losses(ours, train(config, "objective.loss=hinge", f"save_folder={tmp_path / 'hinge'}"))
    assert ours.lines("samples.jsonl")[0]["samples"][0]["reference"] == pairs(9, 1)[0]["chosen"]


class ShortOfMemory(ProbedRecipe):
    """The last rank fails in the last block of each pass without backward that has several rows."""

    def build_fast_paths(self, model, plan):
        read, layer = model.read, model.model.model.layers[-1].mlp

        def fail(*unused):
            raise torch.OutOfMemoryError("out of memory")

        def reading(batch, function):
            fails = ranks.rank() == ranks.world_size() - 1 and batch["num_examples"] > 1
            with layer.register_forward_hook(fail) if fails else contextlib.nullcontext():
                return read(batch, function)

        model.read = reading
        return super().build_fast_paths(model, plan)


@pytest.mark.sweep
@pytest.mark.parametrize("world_size", [1, 2])
def test_the_passes_before_a_step_recover_from_running_out_of_memory(world_size, source, tmp_path):
    config = config_for(tmp_path, source, {"name": "kto", "beta": 0.5})
    job = train(config, ranks=world_size, recipe=ShortOfMemory)

    assert "Out of memory in step 1" in job.output
    assert "Out of memory in the evaluation" in job.output
    assert_same_losses(job, train(config, f"save_folder={tmp_path / 'roomy'}"))


@pytest.mark.sweep
def test_distillation_recovers_in_its_first_step(source, tmp_path):
    config = config_for(tmp_path, source, {"name": "distill", "teacher": save_another(tmp_path / "teacher")})
    job = train(config, ranks=2, recipe=faults.failing(["last block"], faults.above_two_examples))

    assert "Out of memory in step 1" in job.output
    assert_same_losses(job, train(config, f"save_folder={tmp_path / 'roomy'}"))


@pytest.mark.sweep
def test_the_best_loss_is_not_sought_across_a_change_of_beta(config):
    config |= {"keep_best": True, "eval_interval": "1ba", "eval_loader": config["train_loader"]}
    before = train(config, "max_duration=2ba").evaluations
    job = train(config, "objective.beta=0.001")

    assert before[-1]["eval_loss"] < job.evaluations[-1]["eval_loss"]
    assert json.loads((job.folder / "run.json").read_text())["best_step"] > 2
