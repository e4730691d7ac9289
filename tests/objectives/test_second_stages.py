"""An adapter or a checkpoint is the same model for whatever loads it next."""

import json

import pytest
import torch
import transformers

from llmft import ConfigError
from llmft.export.folder import OVERRIDES, overrides_in
from llmft.inference.exported import ExportedModel
from tests.model.lora.test_lora import with_lora
from tests.objectives.test_equalities import config_for
from tests.objectives.test_feature_pairs import ANSWERED
from tests.objectives.test_scoring import texts
from tests.support.jobs import export, train
from tests.support.models import needs_current, tiny_model
from tests.support.multimodal import save_multimodal
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


def supervised(folder, source):
    return config_for(folder, source, {"name": "sft"}, ANSWERED, ANSWERED[:9]) | {"max_duration": "1ba"}


def going_on(config, first, *overrides):
    """With nothing but the base's name and the adapter."""
    model = {"pretrained_model_name_or_path": config["model"]["pretrained_model_name_or_path"]}
    config = config | {"model": model | {"pretrained_lora_id_or_path": str(first.folder)}, "tokenizer": {}}
    return train(config, "eval_first=true", "max_duration=1ba", f"save_folder={first.folder}-2", *overrides)


@torch.no_grad()
def _logits(folder):
    loaded = ExportedModel(folder, None, False)
    return loaded._model(input_ids=torch.tensor([[5, 6, len(loaded._tokenizer) - 1, 7, 8]])).logits


@pytest.mark.parametrize(
    "case", ["overrides", "adapted_ends", pytest.param("table_for_each_layer", marks=needs_current)]
)
def test_an_adapter_answers_and_goes_on_as_its_merged_model(case, source, tmp_path):
    source = save_multimodal("gemma4", tmp_path / "model") if case == "table_for_each_layer" else source
    targets = {"target_modules": ["q_proj", "embed_tokens", "lm_head"]} if case == "adapted_ends" else {}
    config = with_lora(supervised(tmp_path, source), **targets)
    if case == "overrides":
        config["model"]["config_overrides"] = {"rope_theta": 10.0}
    else:
        config["tokenizer"] = {"add_tokens": [f"<token{number}>" for number in range(20)]}
    job = train(config)
    assert export(job.folder, "--out", tmp_path / "adapter", "--no-merge-adapter") == 0

    adapter, merged = (run_ranks(1, _logits, folder)[0] for folder in (tmp_path / "adapter", job.folder / "hf"))
    torch.testing.assert_close(adapter, merged, rtol=0, atol=2e-5)
    assert going_on(config, job).evaluations[0]["eval_loss"] == pytest.approx(
        job.evaluations[-1]["eval_loss"], abs=1e-5
    )


def test_an_adapter_cannot_name_kernels(tmp_path):
    overrides = {
        "_attn_implementation": "some/code",
        "text_config": {"attn_implementation": "some/code", "head_dim": 8},
    }
    (tmp_path / OVERRIDES).write_text(json.dumps(overrides))

    assert overrides_in(tmp_path) == {"text_config": {"head_dim": 8}}


def test_a_classifiers_adapter_keeps_its_classes_in_their_places(source, tmp_path):
    config = with_lora(config_for(tmp_path, source, {"name": "classify"}, *[texts("single")] * 2))
    first = train(config, "objective.labels=[sad, glad, mad]")

    with pytest.raises(ConfigError, match="in another order"):
        going_on(config, first, "objective.labels=[glad, mad, sad]")
    second = going_on(config, first)
    assert second.evaluations[0]["eval_loss"] == pytest.approx(first.evaluations[-1]["eval_loss"], abs=1e-5)
    assert json.loads((second.folder / "hf/config.json").read_text())["id2label"] == {
        "0": "sad",
        "1": "glad",
        "2": "mad",
    }


def test_an_adapter_with_new_tokens_goes_on_as_a_reward_model(source, tmp_path):
    tiny_model(
        "mistral", vocab_size=len(tokenizer := transformers.AutoTokenizer.from_pretrained(source))
    ).save_pretrained(tmp_path / "untied")
    tokenizer.save_pretrained(tmp_path / "untied")
    first = train(with_lora(supervised(tmp_path, tmp_path / "untied")) | {"tokenizer": {"add_tokens": ["<ticket>"]}})
    second = going_on(config_for(tmp_path, tmp_path / "untied", {"name": "reward"}), first, "optimizer.lr=1e-12")

    before, after = (transformers.AutoModel.from_pretrained(job.folder / "hf").state_dict() for job in (first, second))
    torch.testing.assert_close(after, before)


def test_a_checkpoints_spare_rows_are_not_taken_for_those_of_new_tokens(source, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tiny_model("llama", vocab_size=len(tokenizer) + 8).save_pretrained(tmp_path / "padded")
    tokenizer.save_pretrained(tmp_path / "padded")
    first = train(config := supervised(tmp_path, tmp_path / "padded"), "tokenizer.add_tokens=[<a>]")
    again = f"load_path={first.folder}", "load_weights_only=true", f"save_folder={tmp_path / 'second'}"

    with pytest.raises(ConfigError, match="no rows for this run's new tokens"):
        train(config, *again, "tokenizer.add_tokens=[<a>, <b>]")
    assert len(train(config, *again, "tokenizer.add_tokens=[<a>]").steps) == 1


@needs_current
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_scoring_models_towers_do_not_train(has_adapter, tmp_path):
    config = config_for(tmp_path, source := save_multimodal("gemma3", tmp_path / "model"), {"name": "reward"})
    job = train(with_lora(config) if has_adapter else config, "max_duration=1ba", ranks=2)
    assert export(job.folder, "--out", tmp_path / "again") == 0

    assert not [name for name in job.gradients[0] if "vision" in name or "projector" in name]
    towers = [
        transformers.AutoModel.from_pretrained(folder).vision_tower.state_dict()
        for folder in (source, job.folder / "hf", tmp_path / "again")
    ]
    torch.testing.assert_close(towers[1:], towers[:1] * 2, rtol=0, atol=0)
