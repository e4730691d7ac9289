"""What users have stored in each format version still opens."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch

from llmft import ConfigError
from llmft.checkpoint.manifest import FORMAT_VERSION
from llmft.data.shards import prepared
from tests.export.test_export import stored_tensors
from tests.export.test_source import assert_is_its_source, load_whole
from tests.model.lora.test_lora import INPUT_IDS
from tests.support import ROOT
from tests.support.jobs import command, export
from tests.support.models import needs_current
from tests.support.reference import load_plain, nf4_rounded
from tests.support.resuming import assert_bit_equal, assert_same_records, train_until


@pytest.fixture(params=[f"v{version}" for version in range(1, FORMAT_VERSION + 1)])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / request.param, tmp_path / "stored"))


def unbroken_records():
    return list(map(json.loads, Path("unbroken.jsonl").read_text().splitlines()))


@pytest.mark.usefixtures("stored")
def test_a_stored_run_resumes_with_no_change_announced():
    job = train_until(None, "train.yaml", ranks=3)

    assert "after step 2 of 6" in job.output
    assert "Changed" not in job.output
    assert_same_records(job.records, unbroken_records(), 1e-3)


@pytest.mark.usefixtures("stored")
def test_a_stored_checkpoint_exports_the_weights_that_a_resume_loads():
    assert export("run", "--out", "out") == 0

    loaded = train_until(3, "train.yaml").probe.first
    exported = {f"model.{name}": weight for name, weight in load_plain("out").named_parameters()}
    assert_bit_equal(exported, {name: tensor for name, tensor in loaded.items() if ":" not in name})


@pytest.mark.ci
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("stored", ["v1-qlora"], indirect=True)
def test_a_stored_qlora_run_resumes_with_the_weights_that_it_was_training(stored, gpu):
    assert export("run", "--out", "adapter", "--no-merge-adapter") == 0
    job = train_until(None, "train.yaml", ranks=2, gpu=gpu)

    loaded = {
        f"base_model.{name.replace('.default', '')}": tensor
        for name, tensor in job.probe.first.items()
        if ":" not in name
    }
    assert_bit_equal(loaded, stored_tensors(Path("adapter")))
    assert "A new run would train their rows; this one goes on as it began" in job.output
    # In bf16, whose rounding differs by processor.
    assert [step["loss"] for step in job.steps] == pytest.approx(
        [step["loss"] for step in unbroken_records()], rel=5e-3
    )


@pytest.mark.parametrize("stored", ["v1-qlora"], indirect=True)
def test_a_stored_qlora_checkpoint_merges_into_its_decoded_base(stored):
    assert export("run", "--out", "adapter", "--no-merge-adapter") == 0
    assert export("run", "--out", "merged", "--base", "model", "--dtype", "fp32") == 0

    base = load_plain("model")
    for layer in filter(lambda part: isinstance(part, torch.nn.Linear), base.model.modules()):
        layer.weight.data = nf4_rounded(layer.weight.data).bfloat16().float()
    expected = peft.PeftModel.from_pretrained(base, "adapter")(input_ids=INPUT_IDS).logits
    torch.testing.assert_close(load_plain("merged")(INPUT_IDS).logits, expected, rtol=0, atol=2e-5)


@pytest.mark.ci
@needs_current
@pytest.mark.parametrize("stored", ["v1-multimodal"], indirect=True)
def test_a_stored_text_part_exports_whole_with_its_source_and_says_so_without(stored):
    Path("model").rename("moved")
    alone = command("export", "run", "--out", "text")
    assert export("run", "--out", "whole", "--base", "moved") == 0

    assert (alone.returncode, "name the model that the run started from with --base" in alone.stdout) == (0, True)
    assert_is_its_source(Path("whole"), Path("moved"))
    torch.testing.assert_close(load_whole("whole")(INPUT_IDS).logits, load_plain("text")(INPUT_IDS).logits)

    Path("moved").rename("model")
    job = train_until(None, "train.yaml", ranks=2)
    assert_same_records(job.records, unbroken_records(), 1e-4)
    assert_is_its_source(Path("run/hf"), Path("model"))


@pytest.mark.sweep(ci="experts")
@needs_current
@pytest.mark.parametrize("stored", ["v1-experts", "v1-towers", "v1-tower-adapters"], indirect=True)
def test_a_stored_run_keeps_its_towers_and_leaves_its_experts_frozen(stored):
    assert export("run", "--out", "out", "--base", "model") == 0
    names = json.loads(Path("run/checkpoints/ba2/state.json").read_text())["weights"]
    job = train_until(None, "train.yaml", ranks=2)

    assert {f"model.{name}" for name in job.probe.first if ":" not in name} == set(names.values())
    assert_same_records(job.records, unbroken_records(), 1e-4)
    assert ("would adapt the stacked experts too" in job.output) == ("mixtral" in Path("model/config.json").read_text())
    for folder in ("out", "run/hf"):
        assert stored_tensors(Path(folder)).keys() == stored_tensors(Path("model")).keys()


@pytest.mark.parametrize("stored", ["v1-chats"], indirect=True)
def test_a_stored_run_whose_targets_are_corrected_says_so_and_can_go_on(stored):
    assert export("run", "--out", "out") == 0
    with pytest.raises(ConfigError, match=r"llmft has since corrected how it reads such data.*resume_on_changed_data"):
        train_until(None, "train.yaml")

    job = train_until(None, "train.yaml", "resume_on_changed_data=true", ranks=2)

    assert_bit_equal(
        job.probe.first, {f"model.{name}": weight for name, weight in load_plain("out").named_parameters()}
    )
    assert list(job.probe.examples) == [3, 4]


@pytest.mark.usefixtures("stored")
def test_a_stored_run_can_go_on_although_its_held_out_examples_differ_too():
    job = train_until(None, "train.yaml", "resume_on_changed_data=true", "train_loader.dataset.holdout=1")

    assert job.evaluations[-1]["step"] == job.steps[-1]["step"] > 2


@pytest.mark.parametrize("stored", ["v1-chats"], indirect=True)
def test_a_stored_run_on_raw_shards_whose_targets_were_right_just_resumes(stored):
    job = train_until(None, "train.yaml", "tokenizer.chat_template=right.jinja", "save_folder=right")

    assert "after step 2 of 4" in job.output
    assert "Changed" not in job.output


@pytest.mark.sweep(ci="2")
@pytest.mark.parametrize("version", range(1, prepared.FORMAT_VERSION + 1))
def test_stored_shards_train_as_the_rows_that_they_were_prepared_from(version, tmp_path, monkeypatch):
    source, config = {1: ("v1", "train.yaml"), 2: ("v1-chats", "train.yaml"), 3: ("v1-chats", "pairs.yaml")}[version]
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored", tmp_path / "stored") / source)
    in_order = "train_loader.dataset.shuffle=false"
    shards = ["train_loader.dataset.path=null", f"train_loader.dataset.local=../shards-v{version}"]
    job = train_until(None, config, in_order, *shards, "save_folder=from-shards")

    assert_same_records(job.records, train_until(None, config, in_order, "save_folder=from-rows").records)
