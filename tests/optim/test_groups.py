"""`optimizer.disable_grad` and `optimizer.param_groups`, against a plain loop."""

import json
import re

import composer
import numpy as np
import pytest
import torch
import yaml

import llmft
from llmft.config.types import Component
from llmft.optim.adamw_8bit import AdamW8bit
from llmft.optim.groups import weights_to_freeze
from llmft.optim.optimizers import check_optimizer
from llmft.runtime import ConfigError
from tests.export.test_export import stored_tensors
from tests.model.lora.test_lora import Observed, assert_gives_the_live_logits, with_lora
from tests.support.jobs import LR, batches_of, command, export, job_config, token_rows, train
from tests.support.models import tiny_model
from tests.support.reference import load_plain, plain_steps, relative_distance
from tests.support.resuming import (
    ProbedRecordingRecipe,
    assert_bit_equal,
    assert_same_records,
    resumable_config,
    train_until,
)

FROZEN = [r"layers\.0\.", "embed_tokens"]
GROUPS = [{"param_str_match": "norm", "weight_decay": 0}, {"param_str_match": "mlp|norm", "lr": 0.01}]


def with_groups(config, frozen=FROZEN, groups=GROUPS):
    config["optimizer"] |= {"weight_decay": 0.1, "disable_grad": frozen, "param_groups": groups}
    return config


def is_frozen(name):
    return ".layers.0." in name or "embed_tokens" in name


@pytest.mark.sweep(quick="1-")
@pytest.mark.parametrize(
    ("ranks", "setting"),
    [
        (1, "packing=auto"),
        (3, "fsdp_config.activation_checkpointing=true"),
        (3, "fsdp_config.sharding_strategy=NO_SHARD"),
        (3, "fsdp_config.sharding_strategy=SHARD_GRAD_OP"),
        (3, "fsdp_config.offload=cpu"),
        (2, "fsdp_config={offload: nvme, offload_path: DIR}"),
    ],
)
def test_groups_and_frozen_weights_equal_a_plain_loop(ranks, setting, saved_model, tmp_path):
    source = saved_model("mistral")
    job = train(with_groups(job_config(tmp_path, source)), setting.replace("DIR", str(tmp_path)), ranks=ranks)

    model = load_plain(source).train()
    named = {name: weight for name, weight in model.named_parameters() if not is_frozen(name)}
    norms, mlps = ([named[name] for name in named if word in name] for word in ("norm", "mlp"))
    rest = [named[name] for name in named if not re.search("norm|mlp", name)]
    optimizer = torch.optim.SGD(
        [{"params": rest}, {"params": norms, "weight_decay": 0}, {"params": mlps, "lr": 0.01}], LR, weight_decay=0.1
    )
    steps = plain_steps(model, batches_of(token_rows()), optimizer)
    for record, gradients, plain in zip(job.steps, job.gradients, steps, strict=True):
        assert record["loss"] == pytest.approx(plain["loss"], rel=0, abs=1e-5)
        assert (record["lr"], record["lr_group1"], record["lr_group2"]) == (LR, LR, 0.01)
        assert relative_distance(gradients, {name: plain["gradients"][name] for name in named}) < 1e-5
    assert relative_distance(load_plain(job.folder / "hf").state_dict(), model.state_dict()) < 1e-6
    assert f"{sum(map(torch.numel, mlps)):,} in group 2 (mlp|norm, lr 0.01)" in job.output


class Types(llmft.Recipe):
    def build_optimizer(self, model):
        self.probe = {name: weight.dtype for name, weight in model.model.named_parameters()}
        return super().build_optimizer(model)


@pytest.mark.sweep(ci="3-bfloat16")
@pytest.mark.parametrize(("ranks", "dtype"), [(1, "bfloat16"), (3, "bfloat16"), (3, "float32"), (1, "float16")])
def test_frozen_weights_export_bit_for_bit_and_have_no_needless_fp32_copy(ranks, dtype, tmp_path):
    tiny_model("mistral").to(getattr(torch, dtype)).save_pretrained(tmp_path / "model")
    config = with_groups(job_config(tmp_path, tmp_path / "model")) | {"precision": "amp_bf16"}
    train_until(1, config, ranks=ranks)
    job = train(config, recipe=Types, ranks=min(ranks, 2))
    assert export(job.folder, "--out", tmp_path / "out") == 0

    source = stored_tensors(tmp_path / "model")
    for exported in map(stored_tensors, (job.folder / "hf", tmp_path / "out")):
        assert_bit_equal(*({name: each[name] for name in filter(is_frozen, source)} for each in (exported, source)))
        assert not torch.equal(exported["lm_head.weight"], source["lm_head.weight"])
    narrow = {name for name in source if is_frozen(name) and "norm" not in name and dtype == "bfloat16"}
    assert {name for name, held in job.probe.items() if held != torch.float32} == narrow


@pytest.mark.sweep(ci="adamw_8bit")
@pytest.mark.parametrize("name", ["adamw", "decoupled_adamw", "decoupled_lionw", "adamw_8bit"])
def test_groups_resume_on_another_world_size(name, saved_model, tmp_path):
    config = with_groups(resumable_config(tmp_path, saved_model("llama")))
    config["optimizer"]["name"] = name
    first = train_until(4, config, ranks=3, recipe=ProbedRecordingRecipe)
    with pytest.raises(ConfigError, match=r"differs in optimizer\.disable_grad"):
        train_until(None, config, "optimizer.disable_grad=[embed_tokens]")
    second = train_until(None, config, ranks=2, recipe=ProbedRecordingRecipe)

    assert not any(map(is_frozen, first.probe.last))
    assert_bit_equal(second.probe.first, first.probe.last)
    assert [step["lr_group2"] / 0.01 for step in second.steps] == pytest.approx([s["lr"] / 3e-3 for s in second.steps])
    if name == "adamw_8bit":
        # A gradient's last bit, which the ranks decide, can flip a code. So the reference takes the job's gradients.
        expected = in_one_process(first.probe.first, first.gradients + second.gradients, second.steps)
        assert relative_distance({key: second.probe.last[key] for key in expected}, expected) < 1e-6
    else:
        assert_same_records(second.records, train_until(None, config, f"save_folder={tmp_path / 'unbroken'}").records)


def in_one_process(start, gradients, steps):
    weights = {name: start[f"model.{name}"].clone() for name in gradients[0]}
    rest, norms, mlps = groups = [], [], []
    for name, weight in weights.items():
        (norms if "norm" in name else mlps if "mlp" in name else rest).append(weight)
    optimizer = AdamW8bit([{"params": own, "weight_decay": 0.1 * (own is not norms)} for own in groups], lr=1)
    for own, step in zip(gradients, steps, strict=True):
        for group, rate in zip(optimizer.param_groups, (step["lr"], step["lr"], step["lr_group2"]), strict=True):
            group["lr"] = rate
        for name, weight in weights.items():
            weight.grad = own[name]
        optimizer.step()
    return {f"model.{name}": weight for name, weight in weights.items()}


@pytest.mark.sweep
def test_an_adapters_frozen_part_is_saved_and_exported_with_it(saved_model, tmp_path):
    config = with_lora(job_config(tmp_path, saved_model("llama")))
    config = with_groups(config, "lora_A", [{"param_str_match": "lora_B", "lr": 0.5}])
    train_until(1, config, ranks=3)
    job = train(config, recipe=Observed, ranks=2)

    assert {name.split(".")[-3] for name in job.gradients[0]} == {"lora_B"}
    assert export(job.folder, "--out", tmp_path / "adapter", "--no-merge-adapter") == 0
    for folder in (tmp_path / "adapter", job.folder / "hf"):
        assert_gives_the_live_logits(load_plain(folder), job)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("disable_grad=[embeding]", r"disable_grad: embeding matches no weight; .*model\.embed_tokens\.weight"),
        ("disable_grad=weight", "disable_grad: it matches every weight"),
        ("disable_grad=['(']", r"disable_grad: \( is no regular expression"),
        ("param_groups=[{lr: 0.1}]", r"param_groups\[0\]\.param_str_match: missing"),
        ("param_groups=[{param_str_match: mlp, rate: 0.1}]", r"param_groups\[0\]\.rate: unknown key"),
        ("param_groups=[{param_str_match: mlp, lr: -1}]", r"param_groups\[0\]"),
        ("param_groups=[{param_str_match: mlp}, {param_str_match: up_proj}]", r"\[1\]: earlier groups have all"),
    ],
)
def test_a_pattern_or_a_setting_without_effect_is_refused(setting, message, saved_model, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(job_config(tmp_path, saved_model("llama")), f"optimizer.{setting}")


@pytest.mark.parametrize(
    ("pattern", "is_the_head"), [(r"^model\.", False), ("^(?!lm_head)", False), (r"^model\.lm_head", True)]
)
def test_llm_foundrys_names_count_only_where_a_pattern_finds_none_of_the_models_own(pattern, is_the_head):
    model = tiny_model("mistral")
    frozen = weights_to_freeze(model, Component("sgd", {"disable_grad": pattern}))

    assert set(frozen) == set((model.lm_head if is_the_head else model.model).parameters())


def test_a_groups_setting_that_is_null_is_the_optimizers_own():
    groups = [{"param_str_match": "mlp", "lr": None, "momentum": None}]
    own = check_optimizer(Component("sgd", {"lr": 0.3, "momentum": 0.5, "param_groups": groups})).param_groups[1]

    assert (own["lr"], own["momentum"]) == (0.3, 0.5)


def test_a_group_of_adamws_may_ask_for_foreach(tmp_path):
    optimizer = {"param_groups": [{"param_str_match": "mlp", "foreach": True}]}
    built = check_optimizer(llmft.load_config(job_config(tmp_path, "model") | {"optimizer": optimizer}).optimizer)

    assert [(group["foreach"], group["fused"]) for group in built.param_groups] == [(None, None), (True, None)]


def test_the_plan_counts_frozen_weights_without_their_state(saved_model, tmp_path):
    def plan(config):
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
        return json.loads(command("plan", tmp_path / "train.yaml", "--gpu-memory", "1GiB", "--json").stdout)

    config = job_config(tmp_path, saved_model("mistral")) | {"optimizer": {"name": "adamw", "lr": 0.1}}
    everything, some = plan(config), plan(with_groups(config))

    weights = load_plain(saved_model("mistral")).named_parameters()
    frozen = sum(weight.numel() for name, weight in weights if is_frozen(name))
    assert everything["trained_parameters"] - some["trained_parameters"] == frozen
    assert some["parameter_groups"].endswith(f"; {frozen:,} frozen")
    assert some["checkpoint"] <= everything["checkpoint"] - 8 * frozen


class Logs(composer.Callback):
    def batch_end(self, state, logger):
        logger.log_metrics({"doubled": 2 * state.timestamp.batch.value, "tensor": torch.tensor(0.5), "word": "no"})

    def fit_end(self, state, logger):
        logger.log_metrics({"final": 7, "loss": np.array(2.0), 5: np.True_})


def test_a_callbacks_numbers_reach_the_metrics_file(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")) | {"callbacks": {f"{__name__}:Logs": {}}})

    assert [(step["doubled"], step["tensor"]) for step in job.steps] == [(2, 0.5), (4, 0.5), (6, 0.5)]
    assert job.records[-1] == {"step": 3, "final": 7, "callback/loss": 2, "5": 1}
    assert "word" not in job.steps[0]
