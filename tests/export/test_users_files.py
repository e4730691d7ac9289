"""llmft deletes and replaces only what it wrote."""

import os
import time
from pathlib import Path

import pytest

from llmft import ConfigError
from tests.model.lora.test_lora import with_lora
from tests.support.jobs import command, export, job_config, train, write_rows
from tests.support.reference import load_plain, relative_distance
from tests.support.resuming import assert_same_records, train_until
from tests.support.shards import with_data


@pytest.fixture
def config(saved_model, tmp_path):
    return job_config(tmp_path, saved_model("llama")) | {"max_duration": "2ba"}


def put(folder, *names):
    """Returns a check that the files still hold what they were given."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return lambda: all((folder / name).read_text() == f"my {name}" for name in names)


@pytest.mark.sweep(ci="max_duration")
@pytest.mark.parametrize("override", ["max_duration=3ba", "export.dtype=bf16"])
def test_a_new_export_leaves_the_users_files_and_keeps_those_that_they_edited(override, config):
    folder = train(config).folder / "hf"
    weights = (folder / "model.safetensors").read_bytes()
    are_intact = put(folder, "model.gguf", ".git/HEAD", "onnx/config.json")
    (folder / "README.md").write_text("My card.")

    job = train(config, override, ranks=2)

    assert are_intact()
    assert (folder / "model.safetensors").read_bytes() != weights
    assert [path.name for path in folder.glob("*.kept*")] == ["README.md.kept"]
    assert (folder / "README.md.kept").read_text() == "My card."
    assert "kept as README.md.kept" in job.output


def test_no_file_of_the_earlier_export_stays_to_be_loaded_in_place_of_the_new_one(config):
    folder = train(with_lora(config), "export.merge_adapter=false").folder / "hf"
    train(config)

    assert sorted(os.listdir(folder)) == ["README.md", "config.json", "generation_config.json", "model.safetensors"]


def test_a_link_in_the_exports_place_stays_a_link(config, tmp_path):
    folder = train(config).folder / "hf"
    folder.symlink_to(folder.rename(tmp_path / "large disk"))
    before = load_plain(folder).state_dict()

    train(config, "max_duration=3ba")

    assert folder.is_symlink()
    assert relative_distance(load_plain(tmp_path / "large disk").state_dict(), before) > 0


def test_a_model_that_was_put_there_before_the_first_export_is_kept(config):
    put(Path(config["save_folder"]), "hf/.git/HEAD")
    folder = train(config, "export=null").folder / "hf"
    put(folder, "model.safetensors", "config.json")

    train(config)

    assert (folder / "model.safetensors.kept").read_text() == "my model.safetensors"


def test_an_export_without_its_card_is_still_the_result(config):
    (train(config, "save_interval=never").folder / "hf/README.md").unlink()

    assert "finished already" in train(config, "save_interval=never").output


def test_hidden_folders_that_look_like_leftovers_stay_and_true_leftovers_go(config):
    folder = train(config).folder
    are_intact = put(folder, ".notes.partial/a.txt", ".old.removed/a.txt", "checkpoints/.mine.partial/a.txt")
    put(folder, "checkpoints/.ba9.llmft.partial/__0_0.distcp")

    with pytest.raises(ConfigError, match="differs in seed"):
        train(config, "seed=1")
    assert are_intact()
    train(config, "max_duration=3ba")

    assert are_intact()
    assert not (folder / "checkpoints/.ba9.llmft.partial").exists()


@pytest.mark.sweep
def test_a_checkpoint_with_a_users_file_is_neither_pruned_nor_written_over(config):
    folder = train(config, "save_interval=1ba").folder / "checkpoints"
    is_intact = put(folder, "ba1/model/notes.txt")
    put(folder, "ba2/scores.csv")
    (folder / "ba2/state.json").write_text("damaged")

    job = train(config, "save_interval=1ba", "max_duration=5ba")

    assert is_intact()
    assert (folder / "ba2.kept/scores.csv").read_text() == "my ba2/scores.csv"
    assert job.checkpoints == ["ba1", "ba2.kept", "ba4", "ba5"]


@pytest.mark.sweep
def test_a_report_replaces_only_a_report(config, tmp_path):
    folder, rows = train(config).folder, (tmp_path / "train.jsonl").read_bytes()

    refused = command("report", folder, "--out", tmp_path / "train.jsonl")

    assert (refused.returncode, "would be overwritten" in refused.stderr) == (2, True)
    assert (tmp_path / "train.jsonl").read_bytes() == rows
    assert [command("report", folder, "--out", tmp_path / "page").returncode for _ in range(2)] == [0, 0]


def test_an_export_by_hand_leaves_what_is_beside_its_folder(config, tmp_path):
    is_intact = put(tmp_path, ".out.partial/a.txt", ".out.removed/a.txt")

    assert export(train(config).folder, "--out", tmp_path / "out") == 0
    assert is_intact()


def test_the_cache_expires_only_its_own_entries(config, tmp_path):
    is_intact, long_ago = put(tmp_path / "cache/tokens", "mine/summary.json"), time.time() - 99 * 24 * 3600
    put(tmp_path / "cache/tokens", f"{'0' * 32}/summary.json")
    for folder in (tmp_path / "cache/tokens").iterdir():
        os.utime(folder, (long_ago, long_ago))

    train(config, variables={"LLMFT_CACHE": tmp_path / "cache"})

    assert is_intact()
    assert not (tmp_path / "cache/tokens" / ("0" * 32)).exists()


@pytest.mark.sweep
@pytest.mark.parametrize(("path", "save_folder"), [("data", "data/runs/first"), ("data/**/*.jsonl", "data")])
def test_a_runs_own_files_are_not_read_as_its_data(path, save_folder, config, tmp_path):
    unbroken = train(config)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").write_bytes((tmp_path / "train.jsonl").read_bytes())
    config = with_data(config, path=str(tmp_path / path), shuffle=False) | {"save_folder": str(tmp_path / save_folder)}

    train_until(1, config)

    assert_same_records(train(config).records, unbroken.records)


def test_data_that_only_has_the_name_of_a_runs_file_is_read(config, tmp_path):
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/samples.jsonl", [{"input_ids": [5, 6, 7]}])

    assert train(with_data(config, path=str(tmp_path / "data"))).steps[0]["tokens"] == 3
