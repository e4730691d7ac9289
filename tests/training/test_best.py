"""`keep_best` and `early_stopping`, on a run that overfits."""

import json
import shutil

import pytest

from llmft import ConfigError, load_config
from llmft.runtime import RunError
from tests.support.jobs import export, job_config, token_rows, train, write_rows
from tests.support.reference import load_plain, plain_loss
from tests.support.resuming import assert_bit_equal, assert_same_records, train_until

TRAINED = token_rows(7)
HELD_OUT = [{key: ids[:-1] for key, ids in TRAINED[0].items()}, *token_rows(3, seed=1)]
STEPS = 14


@pytest.fixture
def config(tmp_path, saved_model):
    return job_config(tmp_path, saved_model("llama"), TRAINED) | {
        "optimizer": {"name": "adamw", "lr": 0.03},
        "max_duration": f"{STEPS}ba",
        "eval_loader": {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", HELD_OUT)}},
        "eval_interval": "1ba",
    }


def lowest(job):
    best = min(job.evaluations, key=lambda record: record["eval_loss"])
    assert 1 < best["step"] < STEPS - 4, "the run must first learn and then overfit"
    return best


def assert_has_loss(folder, record):
    assert plain_loss(load_plain(folder), HELD_OUT)[0].item() == pytest.approx(record["eval_loss"], abs=1e-5)


@pytest.mark.sweep
def test_the_best_checkpoint_outlasts_newer_ones_and_a_resume_and_is_the_result(config, tmp_path):
    train_until(STEPS - 2, config, "keep_best=true", ranks=2)
    job = train(config, "keep_best=true")

    best = lowest(job)
    assert set(job.checkpoints) == {f"ba{step}" for step in (best["step"], STEPS - 1, STEPS)}
    assert_has_loss(job.folder / "hf", best)
    assert f"for {best['step']} steps" in (job.folder / "hf/README.md").read_text()
    assert export(job.folder, "--out", tmp_path / "again") == 0
    assert_bit_equal(load_plain(tmp_path / "again").state_dict(), load_plain(job.folder / "hf").state_dict())


@pytest.mark.sweep(ci="1")
@pytest.mark.parametrize("signal_after", [None, 1, 2])
def test_early_stopping_ends_at_the_same_step_however_it_is_interrupted(signal_after, config, tmp_path):
    whole = train(config, f"save_folder={tmp_path / 'whole'}")
    best = lowest(whole)
    if signal_after:
        train_until(best["step"] + signal_after, config, "early_stopping.patience=2")
    job = train(config, "early_stopping.patience=2", ranks=2)

    last = best["step"] + 2
    assert_same_records(job.records, [record for record in whole.records if record["step"] <= last], 1e-4)
    assert f"Stopped early after step {last}" in job.output
    assert_has_loss(job.folder / "hf", best)
    assert json.loads((job.folder / "run.json").read_text())["best_step"] == best["step"]


@pytest.mark.sweep
def test_a_run_that_stopped_early_goes_on_only_with_more_patience(config):
    stopped = train(config, "early_stopping.patience=1").steps[-1]["step"]

    assert "Raise early_stopping.patience" in train(config, "early_stopping.patience=1").output
    with pytest.raises(ConfigError, match="early_stopping: it has ended the run"):
        train(config, "early_stopping.patience=1", "max_duration=99ba")
    job = train(config, "early_stopping.patience=3")
    assert stopped < len(job.steps) == lowest(job)["step"] + 3


def test_a_gain_below_min_delta_is_none(config):
    job = train(config, "early_stopping={patience: 1, min_delta: 10}")

    assert "brought no loss lower by more than 10." in job.output
    assert job.evaluations[1]["eval_loss"] < job.evaluations[0]["eval_loss"]
    assert len(job.steps) == 2
    assert_has_loss(job.folder / "hf", job.evaluations[1])


@pytest.mark.sweep
def test_a_damaged_best_checkpoint_is_named_and_the_next_best_can_replace_it(config):
    best = lowest(job := train_until(STEPS - 1, config, "keep_best=true"))
    folder = job.folder / f"checkpoints/ba{best['step']}"
    next(folder.glob("*.distcp")).write_bytes(b"lost")

    with pytest.raises(RunError, match=rf"keep_best: .*ba{best['step']}"):
        train(config, "keep_best=true", ranks=2)
    shutil.rmtree(folder)
    job = train(config, "keep_best=true")
    assert_has_loss(job.folder / "hf", min(job.evaluations[-2:], key=lambda record: record["eval_loss"]))


def test_losses_on_another_evaluation_set_are_not_compared(config, tmp_path):
    train_until(2, config, "keep_best=true")

    with pytest.raises(ConfigError, match=r"differs in .*eval_loader\.dataset"):
        train(config, "keep_best=true", f"eval_loader.dataset.path={write_rows(tmp_path / 'other.jsonl', TRAINED)}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["keep_best=true", "eval_loader=null", "eval_interval=1ep"], "keep_best: there is nothing to evaluate on"),
        (["early_stopping={}", "save_interval=never"], "early_stopping: the best weights are kept as a checkpoint"),
        (["early_stopping={}", "keep_best=false"], "always ends with the best weights"),
        (["early_stopping.min_delta=-1"], "a number from 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message, config):
    with pytest.raises(ConfigError, match=message):
        load_config(config, overrides)
