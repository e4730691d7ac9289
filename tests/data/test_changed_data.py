"""Bad rows, and going on after the data has been mended."""

import shutil

import pytest

from llmft import ConfigError
from tests.support.jobs import job_config, token_rows, train, write_rows
from tests.support.reference import load_plain, plain_loss
from tests.support.resuming import assert_bit_equal, assert_same_records, resumable_config, train_until
from tests.support.shards import inspected, with_data, write_mds

SKIP, GO_ON = "train_loader.dataset.bad_rows=skip", "resume_on_changed_data=true"
ROWS = token_rows(49)
# Past the rows that are checked at the start, in step 6.
BAD = 38


def rewrite(folder, rows):
    shutil.rmtree(folder, ignore_errors=True)
    return write_mds(folder, rows)


@pytest.fixture
def stopped_by_a_bad_row(saved_model, tmp_path):
    rows = [*ROWS[:BAD], {"input_ids": [5, 6], "labels": [5]}, *ROWS[BAD + 1 :]]
    config = job_config(tmp_path, saved_model("llama")) | {"save_interval": "1ba"}
    config = with_data(config, local=rewrite(tmp_path / "shards", rows), shuffle=False)
    with pytest.raises(ConfigError, match=r"row 39: .*train_loader\.dataset\.bad_rows: skip.*resume_on_changed_data"):
        train(config, ranks=2)
    return config


@pytest.mark.sweep
def test_a_run_goes_on_without_a_bad_row_in_shards(stopped_by_a_bad_row):
    job = train_until(None, stopped_by_a_bad_row, SKIP)

    assert job.probe.examples[6] == sorted(row["input_ids"] for row in ROWS[35:BAD] + ROWS[BAD + 1 : 42])
    assert [step["examples"] for step in job.steps] == [7, 7, 7, 7, 7, 6, 7]


@pytest.mark.sweep
def test_a_run_goes_on_with_mended_shards_as_if_they_had_been_right(stopped_by_a_bad_row, tmp_path):
    rewrite(tmp_path / "shards", ROWS)

    with pytest.raises(ConfigError, match=r"differs in train_loader\.dataset .*go on with resume_on_changed_data=true"):
        train(stopped_by_a_bad_row)
    job = train(stopped_by_a_bad_row, GO_ON, ranks=2)

    assert "applied from here on: train_loader.dataset" in job.output
    assert_same_records(job.records, train(stopped_by_a_bad_row, f"save_folder={tmp_path / 'right'}").records)
    assert "finished already" in train(stopped_by_a_bad_row).output


@pytest.mark.sweep
def test_shards_of_equal_sizes_do_not_pass_for_the_same_data(saved_model, tmp_path):
    config = with_data(job_config(tmp_path, saved_model("llama")), local=rewrite(tmp_path / "shards", ROWS))
    index = (tmp_path / "shards/index.json").read_bytes()
    train_until(2, config)
    rewrite(tmp_path / "shards", [row | {"input_ids": row["input_ids"][::-1]} for row in ROWS])
    assert (tmp_path / "shards/index.json").read_bytes() == index

    with pytest.raises(ConfigError, match=r"differs in train_loader\.dataset"):
        train(config, ranks=2)
    assert "applied from here on: train_loader.dataset" in train(config, GO_ON).output


@pytest.mark.ci
def test_bad_rows_of_a_file_are_left_out_and_counted(saved_model, tmp_path):
    clean = inspected(job_config(tmp_path, saved_model("llama"), ROWS[:3]))
    config = job_config(tmp_path, saved_model("llama"), [ROWS[0], {"other": 1}, *ROWS[1:3], {"input_ids": [5, 999]}])

    assert inspected(config, SKIP)["examples"] == clean["examples"]
    assert "5 rows read, 3 kept, 0 truncated, 2 dropped (2 bad)" in train(config, SKIP).output
    with pytest.raises(ConfigError, match="line 2"):
        train(config)
    with pytest.raises(ConfigError, match=r"mend its rows\. In .*line 1"):
        train(job_config(tmp_path, saved_model("llama"), [{"other": 1}]), SKIP)


@pytest.mark.sweep
def test_longer_data_keeps_the_step_and_the_state_and_has_its_own_epochs(saved_model, tmp_path):
    config = resumable_config(tmp_path, saved_model("llama"))
    first = train_until(4, config)
    write_rows(tmp_path / "train.jsonl", ROWS[:35])

    with pytest.raises(ConfigError, match=r"differs in .*seed .*; undo that, or start anew"):
        train(config, GO_ON, "seed=1")
    second = train_until(None, config, GO_ON, ranks=2)

    anew = train_until(None, config, f"save_folder={tmp_path / 'anew'}").probe.examples
    assert_bit_equal(second.probe.first, first.probe.last)
    assert second.probe.examples == {step: anew[step] for step in (5, 6, 7, 8)}
    assert [record["step"] for record in second.evaluations] == [0, 3, 5, 8]


@pytest.mark.sweep
def test_the_best_loss_is_sought_anew_on_other_evaluation_data(saved_model, tmp_path):
    config = resumable_config(tmp_path, saved_model("llama")) | {"keep_best": True, "eval_interval": "1ba"}
    config["optimizer"]["lr"] = 0.03
    write_rows(tmp_path / "eval.jsonl", token_rows())
    train_until(4, config)
    write_rows(tmp_path / "eval.jsonl", other := token_rows(5, seed=2))
    train_until(6, config, GO_ON)
    job = train(config)

    losses = {record["step"]: record["eval_loss"] for record in job.evaluations}
    lowest = min(losses[step] for step in (5, 6, 7, 8))
    assert losses[3] < lowest
    assert plain_loss(load_plain(job.folder / "hf"), other)[0].item() == pytest.approx(lowest, abs=1e-5)


@pytest.mark.sweep(ci="5")
@pytest.mark.parametrize("first_holdout", [5, 0])
def test_a_resumed_run_never_holds_out_what_it_has_trained_on(first_holdout, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"), ROWS[:19]) | {"max_duration": "3ba"}
    train_until(2, config, f"train_loader.dataset.holdout={first_holdout}")
    write_rows(tmp_path / "train.jsonl", ROWS)

    for overrides in ([], [GO_ON]):
        with pytest.raises(ConfigError, match=r"dataset\.holdout: .*has trained on; .*holdout=0 and an eval_loader"):
            train(config, "train_loader.dataset.holdout=5", *overrides)
    unseen = token_rows(5, seed=2)
    job = train(config, GO_ON, f"eval_loader.dataset.path={write_rows(tmp_path / 'eval.jsonl', unseen)}")

    expected = plain_loss(load_plain(job.folder / "hf"), unseen)[0].item()
    assert job.evaluations[-1]["eval_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.sweep
def test_a_mended_training_row_leaves_the_holdout_as_it_was(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"), rows := ROWS[:19]) | {"max_duration": "3ba"}
    config["train_loader"]["dataset"]["holdout"] = 5
    trained = [ids for step in train_until(2, config).probe.examples.values() for ids in step]
    held = [row for row in rows if row["input_ids"] not in trained]
    write_rows(tmp_path / "train.jsonl", [ROWS[-1] if row["input_ids"] == trained[0] else row for row in rows])
    job = train(config, GO_ON)

    expected = plain_loss(load_plain(job.folder / "hf"), held)[0].item()
    assert job.evaluations[-1]["eval_loss"] == pytest.approx(expected, abs=1e-5)
