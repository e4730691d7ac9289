"""The export's README.md, as the hub's own library reads it."""

import re

import huggingface_hub
import pytest
import yaml

from llmft import load_config
from llmft.export.model_card import ModelCard, describe_origin
from llmft.kinds import CAUSAL
from llmft.run.identity import run_identity
from tests.support.jobs import job_config, train

SECRET = "hf_0123456789abcdefghij"


def blocks_of(card):
    return [yaml.safe_load(text) for _, text in re.findall(r"^(`{3,})yaml\n(.*?)^\1$", card.text, re.M | re.S)]


def card_of(folder, is_adapter=False, **settings):
    config = load_config({"save_folder": "runs/first"} | settings)
    ModelCard(run_identity(config, {}), describe_origin(config)).write(folder, CAUSAL, 7, is_adapter)
    return huggingface_hub.ModelCard.load(folder / "README.md")


@pytest.mark.ci
def test_a_runs_card_names_its_base_its_data_and_its_settings(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), ranks=2)

    card = huggingface_hub.ModelCard.load(job.folder / "hf/README.md")
    data, settings = blocks_of(card)
    assert f"for 3 steps from `{saved_model('llama')}`" in card.text
    assert card.data.base_model is None
    assert data["train_loader"]["path"] == str(tmp_path / "train.jsonl")
    assert (settings["optimizer.name"], settings["optimizer.lr"], settings["seed"]) == ("sgd", 0.05, 17)


def test_names_on_the_hub_are_linked_and_no_secret_is_written(tmp_path):
    card = card_of(
        tmp_path,
        is_adapter=True,
        model={"pretrained_model_name_or_path": "some/model", "peft_config": {"peft_type": "LORA", "r": 4}},
        train_loader={"dataset": {"hf_name": "some/rows", "hf_kwargs": {"token": SECRET}}},
    )

    assert card.data.to_dict() == {
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "base_model": "some/model",
        "base_model_relation": "adapter",
        "datasets": ["some/rows"],
        "tags": ["llmft", "lora"],
    }
    assert SECRET not in card.content


@pytest.mark.parametrize(("name", "key"), [("dpo", "reference"), ("distill", "teacher")])
def test_another_model_stands_by_its_name_and_not_its_checksum(name, key, tmp_path):
    settings = {"model": {"pretrained_model_name_or_path": "m"}, "train_loader": {"dataset": {"path": "rows"}}}
    config = load_config(settings | {"save_folder": "run", "objective": {"name": name, key: "some/other"}})
    ModelCard(run_identity(config, {f"objective.{key}": "33d3"}), describe_origin(config)).write(
        tmp_path, CAUSAL, 7, False
    )

    assert blocks_of(huggingface_hub.ModelCard.load(tmp_path / "README.md"))[1][f"objective.{key}"] == "some/other"


def test_markup_in_a_name_stays_text(tmp_path):
    name = "a`b\n```\n# <b>"
    card = card_of(
        tmp_path, run_name=name, model={"pretrained_model_name_or_path": "m"}, train_loader={"dataset": {"path": name}}
    )

    assert card.text.strip().splitlines()[0] == "# ```` a`b ``` # <b> ````"
    assert blocks_of(card)[0]["train_loader"]["path"] == name
