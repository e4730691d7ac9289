"""LoRA and QLoRA on stacked experts, against plain peft."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from llmft import ConfigError
from llmft.config import ModelConfig
from llmft.kinds import CAUSAL
from llmft.model.build import prepare_model
from llmft.model.experts.layers import grouped_layers, uses_grouped_products
from llmft.model.lora.adapter import adapter_of
from tests.model.lora.test_lora import LORA, Observed, assert_gives_the_live_logits, plain_peft_steps, with_lora
from tests.model.test_fast_paths import choose
from tests.support.jobs import export, job_config, train
from tests.support.models import needs_current, tiny_model
from tests.support.reference import load_plain, nf4_rounded
from tests.support.resuming import assert_bit_equal, assert_same_records, resumable_config, train_until

pytestmark = [needs_current, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def all_linear_by_hand(model):
    layers = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear and name != "lm_head"]
    stacks = [name for name, weight in model.named_parameters() if "experts." in name and weight.ndim == 3]
    return {"target_modules": layers, "target_parameters": stacks}


@pytest.mark.sweep(quick="gpt_oss-1-None", ci="mixtral-3-nf4")
@pytest.mark.parametrize(
    ("family", "ranks", "quantization", "settings"),
    [
        ("gpt_oss", 1, None, {}),
        ("gpt_oss", 2, "nf4", {"use_rslora": True}),
        ("mixtral", 3, "nf4", {"r": 3}),
        ("qwen3_moe", 2, None, {"rank_pattern": {"down_proj": 2}}),
        ("qwen3_5_moe_text", 2, None, {}),
        ("nemotron_h", 1, None, {"target_modules": ["q_proj", "up_proj"], "target_parameters": ["experts.up_proj"]}),
    ],
)
def test_it_equals_plain_peft_and_both_exports_give_its_logits(
    family, ranks, quantization, settings, saved_model, tmp_path
):
    config = with_lora(job_config(tmp_path, saved_model(family)), quantization, **settings)
    job = train(config, "device_train_microbatch_tokens=48", ranks=ranks, recipe=Observed)

    def base():
        model = load_plain(saved_model(family))
        layers = [layer.weight for layer in model.model.layers.modules() if type(layer) is torch.nn.Linear]
        for weight in [*layers, *(weight for weight in model.parameters() if weight.ndim == 3)] if quantization else ():
            weight.data = nf4_rounded(weight.data.flatten(0, -2)).view(weight.shape)
        return model

    targets = all_linear_by_hand(base())
    for key in targets.keys() & settings.keys():
        targets[key] = [name for name in targets[key] if name.endswith(tuple(settings[key]))]
    plain_peft_steps(base(), job, settings | targets)
    assert any(gradient.any() for name, gradient in job.gradients[-1].items() if ".experts.lora_A" in name)
    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)
    assert export(job.folder, "--out", tmp_path / "adapter", "--no-merge-adapter") == 0
    assert_gives_the_live_logits(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter"), job)
    assert export(job.folder, "--out", tmp_path / "merged") == 0
    assert_bit_equal(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "merged", job.folder / "hf")))


@pytest.mark.sweep
def test_it_resumes_exactly_from_two_ranks_on_three(saved_model, tmp_path):
    config = with_lora(resumable_config(tmp_path, saved_model("mixtral")), "nf4")
    config["export"] = {"merge_adapter": False}
    unbroken = train_until(None, config, f"save_folder={tmp_path / 'unbroken'}")
    first = train_until(4, config, ranks=2)
    second = train_until(None, config, ranks=3)

    assert_bit_equal(second.probe.first, first.probe.last)
    assert_same_records(second.records, unbroken.records)
    assert len(json.loads((second.folder / "hf/adapter_config.json").read_text())["target_parameters"]) == 4


def adapted(family, quantization=None, **settings):
    model = tiny_model(family)
    config = ModelConfig(pretrained_model_name_or_path="m", peft_config=LORA | settings, quantization=quantization)
    prepare_model(model, config, CAUSAL, torch.float32, torch.device("cpu"))
    stacks = adapter_of(model).config.target_parameters
    assert sum(".experts." in name and "lora_A" in name for name, _ in model.named_parameters()) == len(stacks)
    return [".".join(name.split(".")[2::3]) for name in stacks]


@pytest.mark.parametrize(
    ("settings", "stacks", "words"),
    [
        ({}, ["0.gate_up_proj", "0.down_proj", "1.gate_up_proj", "1.down_proj"], ""),
        ({"target_parameters": []}, [], ""),
        ({"exclude_modules": ["experts"]}, [], ""),
        ({"exclude_modules": ["down_proj"]}, ["0.gate_up_proj", "1.gate_up_proj"], ""),
        ({"layers_to_transform": [1]}, ["1.gate_up_proj", "1.down_proj"], ""),
        ({"target_modules": [], "target_parameters": ["down_proj"]}, ["0.down_proj", "1.down_proj"], ""),
        ({"lora_dropout": 0.1}, [], "stay frozen, since peft has no dropout for them"),
        ({"target_modules": ["q_proj", "up_proj"]}, [], f"set target_parameters=[{', '.join(STACKS)}]"),
        ({"target_modules": ".*(gate|up|down)_proj"}, [], "stay frozen, since target_modules is not all-linear"),
    ],
)
def test_which_stacks_get_an_adapter(settings, stacks, words, capsys):
    assert adapted("qwen3_next", **settings) == stacks

    output = capsys.readouterr().out
    assert words in output
    assert bool(output) == bool(words)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mixtral", {"target_parameters": ["gate.weight"]}, "gate.weight is no stack of .* choose among .experts.gate"),
        ("mixtral", {"target_parameters": STACKS, "lora_dropout": 0.1}, "lora_dropout: peft has none"),
        ("llama", {"target_parameters": STACKS}, "no stack of experts .* remove the key"),
        ("llama4_text", {"quantization": "nf4"}, "of a kind that cannot be quantized"),
    ],
)
def test_what_cannot_be_done_is_refused(family, settings, message):
    with pytest.raises(ConfigError, match=message):
        adapted(family, **settings)


def test_a_layer_that_does_more_than_its_products_keeps_its_own_code():
    model = tiny_model("mixtral")
    layer = model.model.layers[1].mlp.experts
    own = type(layer).forward
    assert len(grouped_layers(model)) == 2

    layer.__class__ = type("Scaled", (type(layer),), {"forward": lambda *arguments: 1.01 * own(*arguments)})

    assert not grouped_layers(model)


@pytest.mark.parametrize("peft_config", [None, LORA])
def test_a_device_whose_grouped_products_are_wrong_is_caught(peft_config, monkeypatch):
    model, right = tiny_model("mixtral"), torch.nn.functional.grouped_mm
    config = ModelConfig(pretrained_model_name_or_path="m", peft_config=peft_config)
    prepare_model(model, config, CAUSAL, torch.float32, torch.device("cpu"))

    def with_stale_memory(left, other, offs):
        product = right(left, other, offs=offs)
        return product if product.ndim == 2 else torch.where(product == 0, 9.0, product)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", with_stale_memory)

    if peft_config:
        with pytest.raises(ConfigError, match="here they differ from a loop's; set target_parameters"):
            choose(model)
    else:
        assert uses_grouped_products(model)
        assert not uses_grouped_products(choose(model)[0].model)
