"""Encoder-decoder and masked models, against plain transformers."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
import yaml

from llmft.batches.sample import TokenSequence
from llmft.config import ModelConfig
from llmft.kinds import CAUSAL, MASKED, SEQ2SEQ
from llmft.kinds.masked import MASKABLE, Masking
from llmft.model.loading.architecture import resolve_max_seq_len
from llmft.runtime import ConfigError
from llmft.training.blueprint import model_class
from tests.model.lora.test_lora import LORA
from tests.support import ROOT, census
from tests.support.jobs import assert_equals_plain_loop, export, job_config, token_rows, train
from tests.support.models import MASKED_FAMILIES, SEQ2SEQ_FAMILIES, auto_class, save_with_tokenizer, tiny_config
from tests.support.reference import load_plain, unshifted_loss
from tests.support.resuming import assert_bit_equal, assert_same_records, train_until
from tests.support.shards import command, inspected, with_data

TEXTS = [{"text": "the user and the assistant say hello " * (1 + number % 3) + str(number)} for number in range(15)]


def rows_for(family):
    return census.rows_for("hf_seq2seq_lm" if family in SEQ2SEQ_FAMILIES else "hf_masked_lm")


@pytest.mark.sweep(quick="t5", ci="roberta")
@pytest.mark.parametrize(
    ("family", "ranks", "setting"),
    [
        ("t5", 2, "fsdp_config.activation_checkpointing=true"),
        ("bart", 3, "fsdp_config.offload=cpu"),
        ("m2m_100", 2, "device_train_microbatch_tokens=64"),
        ("distilbert", 1, "device_train_microbatch_tokens=64"),
        ("roberta", 2, "fsdp_config.sharding_strategy=SHARD_GRAD_OP"),
    ],
)
def test_each_family_equals_the_plain_loop_and_exports(family, ranks, setting, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model(family), rows_for(family)), setting, ranks=ranks)

    assert job.fast_paths.description.startswith("padded")
    assert_equals_plain_loop(job, saved_model(family), rows_for(family), auto_class(family))
    assert export(job.folder, "--out", tmp_path / "out") == 0
    assert_bit_equal(
        *(load_plain(path, auto_class(family)).state_dict() for path in (tmp_path / "out", job.folder / "hf"))
    )


@pytest.mark.sweep
def test_masks_follow_the_seed_and_the_epoch_and_not_the_ranks(tmp_path):
    config = job_config(tmp_path, save_with_tokenizer("roberta", tmp_path / "model"), TEXTS)
    config |= {"max_duration": "2ep", "optimizer": {"name": "sgd", "lr": 0}, "eval_loader": config["train_loader"]}
    unbroken = train_until(None, config, f"save_folder={tmp_path / 'unbroken'}")
    train_until(2, config, ranks=2)
    resumed = train_until(None, config, ranks=3)

    assert_same_records(resumed.records, unbroken.records)
    assert unbroken.probe.examples[1] != unbroken.probe.examples[4]
    assert len({evaluation["eval_loss"] for evaluation in unbroken.evaluations}) == 1
    assert inspected(config)["examples"] != inspected(config, "seed=1")["examples"]


def test_masking_has_berts_shares():
    ids = np.arange(10, 100_010, dtype=np.int32)
    masked = Masking(0, 0.15, 1, 10, varies=True)(TokenSequence(ids, np.where(ids % 2, MASKABLE, -100)), 0)
    chosen = masked.labels != -100

    assert (masked.labels[chosen] == ids[chosen]).all()
    assert (masked.input_ids[~chosen] == ids[~chosen]).all()
    assert not chosen[::2].any()
    assert chosen[1::2].mean() == pytest.approx(0.15, abs=0.01)
    assert (masked.input_ids[chosen] == 1).mean() == pytest.approx(0.8 + 0.1 / 10, abs=0.02)
    assert (masked.input_ids[chosen] == ids[chosen]).mean() == pytest.approx(0.1, abs=0.02)


def test_a_long_text_is_split_into_pieces_that_each_open_as_it_does(tmp_path):
    config = job_config(tmp_path, save_with_tokenizer("roberta", tmp_path / "model"), TEXTS[2:3])
    everything = "train_loader.dataset.mlm_probability=1"
    [whole], pieces = (inspected(config, everything, f"max_seq_len={limit}")["examples"] for limit in (200, 8))

    assert {(piece["input_ids"][0], piece["labels"][0]) for piece in pieces} == {(1, -100)}
    assert max(len(piece["labels"]) for piece in pieces) == 8
    assert [label for piece in pieces for label in piece["labels"][1:]] == whole["labels"][1:]


def test_source_and_target_are_cut_apart_and_survive_prepare(tmp_path):
    rows = [{"prompt": "say " * 20, "response": "hello"}, {"prompt": "say", "response": "hello " * 20}]
    config = job_config(tmp_path, save_with_tokenizer("t5", tmp_path / "model"), rows) | {"max_seq_len": 8}
    tokenizer, shown = transformers.AutoTokenizer.from_pretrained(tmp_path / "model"), inspected(config)

    assert shown["truncated"] == 2
    assert shown["examples"] == [
        {"input_ids": tokenizer.encode(row["prompt"])[:8], "labels": [*tokenizer.encode(row["response"]), 2][:8]}
        for row in rows
    ]
    assert command("prepare", config, "--out", tmp_path / "set")[0] == 0
    assert inspected(with_data(config, local=str(tmp_path / "set")))["examples"] == shown["examples"]


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["t5", "roberta"])
def test_an_adapter_loads_in_plain_peft_and_merges_to_the_same_model(family, saved_model, tmp_path):
    rows = rows_for(family)
    config = job_config(tmp_path, saved_model(family), rows)
    config["model"]["peft_config"] = LORA | {"target_modules": ["q", "v"] if family == "t5" else ["query", "value"]}
    job = train(config | {"eval_loader": config["train_loader"], "export": {"merge_adapter": False}}, ranks=2)
    assert export(job.folder, "--out", tmp_path / "merged", "--merge-adapter") == 0

    adapted = peft.PeftModel.from_pretrained(load_plain(saved_model(family), auto_class(family)), job.folder / "hf")
    for model in (adapted, load_plain(tmp_path / "merged", auto_class(family))):
        assert unshifted_loss(model, rows)[0].item() == pytest.approx(job.evaluations[-1]["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("family", "rows", "override", "message"),
    [
        ("t5", TEXTS, "seed=1", "line 1: an encoder-decoder needs a source and a target"),
        ("t5", token_rows(), "seed=1", "the labels start with -100"),
        (
            "t5",
            TEXTS,
            "model.name=hf_masked_lm",
            "model.name: .* no masked language model; set model.name to hf_seq2seq",
        ),
        ("t5", TEXTS, "train_loader.dataset.mlm_probability=0.2", "encoder-decoder models hide no tokens"),
        ("roberta", [{"prompt": "a", "response": "b"}], "seed=1", r"columns: \{text: prompt\}"),
        ("t5", rows_for("t5"), "model.peft_config={modules_to_save: [lm_head]}", "head must stay tied"),
        ("roberta", TEXTS, "packing=true", "masked models are not packed"),
    ],
)
def test_what_does_not_suit_the_kind_is_refused(family, rows, override, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(job_config(tmp_path, save_with_tokenizer(family, tmp_path / "model"), rows), override)


def test_auto_goes_by_the_config_and_roberta_has_fewer_positions_than_it_says():
    def kind(architecture):
        return model_class(ModelConfig(pretrained_model_name_or_path="m"), architecture).kind

    assert kind(transformers.BartConfig(architectures=["BartForMaskedLM"])) is SEQ2SEQ
    assert kind(transformers.BertConfig(architectures=["BertForMaskedLM"])) is MASKED
    assert kind(transformers.DistilBertConfig()) is MASKED
    assert kind(transformers.BertConfig(architectures=["BertLMHeadModel"])) is CAUSAL
    limits = [resolve_max_seq_len(tiny_config(family, pad_token_id=1), None, MASKED) for family in MASKED_FAMILIES]
    assert limits == [256, 254]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "family"), [("t5", "t5"), ("bert", "distilbert")])
def test_real_weights_start_from_plain_transformers_loss_on_two_ranks(name, family, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    path, settings = (
        f"yamls/{name}.yaml",
        ["max_duration=4ba", "save_interval=never", f"save_folder={tmp_path / 'run'}"],
    )
    job = train_until(None, path, *settings, ranks=2)
    config = yaml.safe_load(Path(path).read_text()) | {"save_folder": str(tmp_path / "unused")}
    source = config["model"]["pretrained_model_name_or_path"]
    if name == "t5":
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        texts = map(json.loads, Path(config["eval_loader"]["dataset"]["path"]).read_text().splitlines())
        rows = [tokenizer(row["prompt"], text_target=row["response"]) for row in texts]
    else:
        rows = inspected(config | {"train_loader": config["eval_loader"]})["examples"]

    with torch.no_grad():
        before, after = (
            unshifted_loss(load_plain(at, auto_class(family)), rows)[0] for at in (source, job.folder / "hf")
        )
    assert [evaluation["eval_loss"] for evaluation in job.evaluations] == pytest.approx(
        [before.item(), after.item()], abs=1e-4
    )
    assert after < before
