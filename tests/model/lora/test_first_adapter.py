"""A run that starts from an adapter, against plain peft."""

import json
import shutil

import peft
import pytest
import torch

from llmft.runtime import ConfigError
from tests.model.lora.test_lora import INPUT_IDS, Observed, assert_gives_the_live_logits, with_lora
from tests.support.jobs import LR, batches_of, export, job_config, token_rows, train
from tests.support.models import needs_current, tiny_model
from tests.support.reference import load_plain, plain_loss, plain_steps, relative_distance
from tests.support.resuming import assert_bit_equal, assert_same_records, resumable_config, train_until

KEY = "model.pretrained_lora_id_or_path"
pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|fan_in_fan_out|save_embedding_layers)")


def plain_adapter(source, folder, **settings):
    """As if plain peft had trained it."""
    torch.manual_seed(1)
    lora = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12} | settings)
    model = peft.get_peft_model(load_plain(source), lora)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def our_name(name):
    name = name.replace(".modules_to_save.default", "")
    return name.replace("token_adapter.trainable_tokens_delta.default", "trained_rows")


@pytest.mark.sweep(quick="llama-1", ci="gpt2")
@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("llama", 1, {"target_modules": "all-linear", "use_dora": True}),
        ("llama", 3, {}),
        ("gpt2", 3, {"use_dora": True, "use_rslora": True, "bias": "all"}),
        ("mistral", 3, {"modules_to_save": ["lm_head", "norm"], "rank_pattern": {"q_proj": 2}}),
        ("mistral", 1, {"target_modules": ["embed_tokens", "v_proj"]}),
        ("mistral", 3, {"trainable_token_indices": {"embed_tokens": [9, 4], "lm_head": [30]}}),
        ("llama", 1, {"trainable_token_indices": [9, 4]}),
        pytest.param("qwen3_moe", 2, {"target_modules": [], "target_parameters": ["down_proj"]}, marks=needs_current),
    ],
)
def test_an_adapter_of_plain_pefts_trains_on_as_in_plain_peft(family, ranks, settings, saved_model, tmp_path):
    source = saved_model(family)
    adapter = plain_adapter(source, tmp_path / "adapter", **settings)
    job = train(job_config(tmp_path, source), f"{KEY}={adapter}", ranks=ranks, recipe=Observed)

    model = peft.PeftModel.from_pretrained(load_plain(source), adapter, is_trainable=True).get_base_model().train()
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    steps = plain_steps(model, batches_of(token_rows()), torch.optim.SGD(map(model.get_parameter, names), LR))
    for record, gradients, plain in zip(job.steps, job.gradients, steps, strict=True):
        assert record["loss"] == pytest.approx(plain["loss"], rel=0, abs=1e-5)
        assert relative_distance(gradients, {our_name(name): plain["gradients"][name] for name in names}) < 1e-5
    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)
    assert export(job.folder, "--out", tmp_path / "next", "--no-merge-adapter") == 0
    assert_gives_the_live_logits(peft.PeftModel.from_pretrained(load_plain(source), tmp_path / "next"), job)
    assert "pretrained_lora_id_or_path" in (job.folder / "hf/README.md").read_text()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("key", "place"),
    [(KEY, "run"), (KEY, "run/checkpoints/ba3"), (KEY, "run/hf"), ("model.pretrained_model_name_or_path", "run/hf")],
)
def test_a_second_stage_starts_where_the_first_ended(key, place, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))
    merges = f"export.merge_adapter={not place.endswith('hf')}"
    first = train(with_lora(job_config(tmp_path, saved_model("llama")), use_dora=True), merges, recipe=Observed)
    second = train(config, f"{key}={tmp_path / place}", f"save_folder={tmp_path / 'second'}", ranks=2, recipe=Observed)

    assert export(first.folder, "--out", tmp_path / "merged", "--merge-adapter") == 0
    expected, _ = plain_loss(load_plain(tmp_path / "merged"), batches_of(token_rows())[0])
    assert second.steps[0]["loss"] == pytest.approx(expected.item(), rel=0, abs=1e-5)
    assert second.probe["first"].keys() == first.probe["first"].keys()


@pytest.mark.sweep
def test_it_resumes_on_another_world_size_but_not_from_another_adapter(saved_model, tmp_path):
    source = saved_model("llama")
    adapter = plain_adapter(source, tmp_path / "adapter", use_dora=True, trainable_token_indices=[5, 6])
    config = resumable_config(tmp_path, source)
    config["model"]["pretrained_lora_id_or_path"] = str(adapter)
    unbroken = train_until(None, config, f"save_folder={tmp_path / 'unbroken'}")
    first = train_until(4, config, ranks=3)
    other = plain_adapter(source, tmp_path / "other", use_dora=True, trainable_token_indices=[5, 6], r=2)
    with pytest.raises(ConfigError, match="pretrained_lora_id_or_path"):
        train_until(None, config, f"{KEY}={other}")
    second = train_until(None, config, f"{KEY}={shutil.move(adapter, tmp_path / 'moved')}", ranks=2)

    assert_bit_equal(second.probe.first, first.probe.last)
    assert_same_records(second.records, unbroken.records)


@pytest.mark.sweep
def test_further_targets_start_without_effect(saved_model, tmp_path):
    source = saved_model("llama")
    adapter = plain_adapter(source, tmp_path / "adapter", use_dora=True)
    job = train(job_config(tmp_path, source), f"{KEY}={adapter}", "model.peft_config={target_modules: all-linear}")

    expected, _ = plain_loss(peft.PeftModel.from_pretrained(load_plain(source), adapter), batches_of(token_rows())[0])
    assert job.steps[0]["loss"] == pytest.approx(expected.item(), rel=0, abs=1e-5)
    assert any("up_proj" in name for name in job.gradients[0])


@pytest.mark.sweep(quick="r: 8")
@pytest.mark.parametrize(
    ("edit", "override", "message"),
    [
        ({}, "model.peft_config={r: 8}", r"peft_config\.r: .* was trained with 4; set that"),
        ({}, "model.peft_config={target_modules: [q_proj]}", "has no place for its .*v_proj"),
        ({}, "model.pretrained_model_name_or_path=WIDER", "name the model and the tokenizer that it was trained with"),
        ({"peft_type": "IA3"}, "seed=1", "it is of the type IA3"),
        ({"init_lora_weights": "pissa"}, "seed=1", "does not support its init_lora_weights"),
        ({}, f"{KEY}=WIDER", "is a whole model"),
    ],
)
def test_an_adapter_that_would_become_another_is_refused(edit, override, message, saved_model, tmp_path):
    adapter = plain_adapter(saved_model("llama"), tmp_path / "adapter")
    settings = adapter / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | edit))
    tiny_model("llama", hidden_size=48).save_pretrained(tmp_path / "wider")
    overrides = f"{KEY}={adapter}", override.replace("WIDER", str(tmp_path / "wider"))

    with pytest.raises(ConfigError, match=message):
        train(job_config(tmp_path, saved_model("llama")), *overrides, ranks=2)


@pytest.mark.sweep
@pytest.mark.parametrize("overrides", [["model.quantization=nf4"], ["fsdp_config.offload=cpu"]])
def test_a_new_dora_changes_nothing_at_first_and_merges(overrides, saved_model, tmp_path):
    config = with_lora(job_config(tmp_path, saved_model("llama")))
    plain = train(config, *overrides, f"save_folder={tmp_path / 'plain'}")
    job = train(config, *overrides, "model.peft_config.use_dora=true", ranks=3, recipe=Observed)

    assert job.steps[0]["loss"] == pytest.approx(plain.steps[0]["loss"], rel=0, abs=1e-5)
    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)
    assert not torch.allclose(load_plain(plain.folder / "hf")(INPUT_IDS).logits, job.probe["logits"], atol=1e-3)
