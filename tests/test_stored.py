"""What users have stored in each format version still opens."""

import json
import shutil
from pathlib import Path

import pytest

from llmft.checkpoint.manifest import FORMAT_VERSION
from llmft.data.streams import prepared
from tests.support.jobs import export
from tests.support.reference import load_plain
from tests.support.resuming import assert_bit_equal, assert_same_records, train_until


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / f"stored/v{request.param}", tmp_path / "stored"))


@pytest.mark.usefixtures("stored")
def test_a_stored_run_resumes_with_no_change_announced():
    job = train_until(None, "train.yaml", ranks=3)

    assert "after step 2 of 6" in job.output
    assert "Changed" not in job.output
    assert_same_records(job.records, map(json.loads, Path("unbroken.jsonl").read_text().splitlines()), 1e-3)


@pytest.mark.usefixtures("stored")
def test_a_stored_checkpoint_exports_the_weights_that_a_resume_loads():
    assert export("run", "--out", "out") == 0

    loaded = train_until(3, "train.yaml").probe.first
    exported = {f"model.{name}": weight for name, weight in load_plain("out").named_parameters()}
    assert_bit_equal(exported, {name: tensor for name, tensor in loaded.items() if ":" not in name})


@pytest.mark.parametrize("version", range(1, prepared.FORMAT_VERSION + 1))
def test_stored_shards_train_as_the_rows_that_they_were_prepared_from(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored") / "v1")
    in_order = "train_loader.dataset.shuffle=false"
    shards = ["train_loader.dataset.path=null", f"train_loader.dataset.local=../shards-v{version}"]
    job = train_until(None, "train.yaml", in_order, *shards, "save_folder=from-shards")

    assert_same_records(job.records, train_until(None, "train.yaml", in_order, "save_folder=from-rows").records)
