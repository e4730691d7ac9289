"""The promise: the hardware settings change neither the loss nor the gradients."""

import pytest
import torch
import transformers
from transformers.models.codegen import modeling_codegen

from llmft import ConfigError
from llmft.batches.microbatch import Layout
from tests.support.jobs import assert_equals_plain_loop, job_config, token_rows, train
from tests.support.models import (
    CORE_FAMILIES,
    ODD_FAMILIES,
    OTHER_FAMILIES,
    tiny_model,
)
from tests.support.reference import load_plain, relative_distance

SMALL_BUDGET = "device_train_microbatch_tokens=48"
ON_STOCK_TORCH = torch.__version__ < "2.8"
# transformers 4's GPT-2 passes no arguments on to its attention.
PADDED_FAMILIES = {"bloom"} | ({"gpt2"} if transformers.__version__ < "5" else set())
PADDED_FAMILIES |= set() if hasattr(modeling_codegen, "ALL_ATTENTION_FUNCTIONS") else {"codegen"}


@pytest.mark.sweep(quick="llama-3-48", ci="bloom-2-48")
@pytest.mark.parametrize("budget", [48, 2048])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("family", CORE_FAMILIES)
def test_gradients_depend_on_neither_world_size_nor_budget(family, ranks, budget, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model(family)), f"device_train_microbatch_tokens={budget}", ranks=ranks)

    assert_equals_plain_loop(job, saved_model(family))
    assert job.fast_paths.fused_loss
    assert job.fast_paths.layout is (Layout.PADDED if family in PADDED_FAMILIES else Layout.PACKED)
    assert [(step["examples"], step["world_size"]) for step in job.steps] == [(7, ranks), (7, ranks), (1, ranks)]


@pytest.mark.parametrize("family", [*OTHER_FAMILIES, *ODD_FAMILIES])
@pytest.mark.sweep
def test_other_families_equal_the_plain_loop_when_sharded(family, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model(family)), "device_train_microbatch_tokens=80", ranks=2)

    assert_equals_plain_loop(job, saved_model(family))


@pytest.mark.sweep(ci="SHARD_GRAD_OP-3-False")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("strategy", "ranks"), [("FULL_SHARD", 1), ("FULL_SHARD", 2), ("SHARD_GRAD_OP", 3), ("NO_SHARD", 3), ("auto", 1)]
)
def test_every_sharding_strategy_equals_the_plain_loop(strategy, ranks, recompute, saved_model, tmp_path):
    settings = [f"fsdp_config.sharding_strategy={strategy}", f"fsdp_config.activation_checkpointing={recompute}"]
    job = train(job_config(tmp_path, saved_model("opt")), SMALL_BUDGET, *settings, ranks=ranks)

    assert_equals_plain_loop(job, saved_model("opt"))


@pytest.mark.sweep
@pytest.mark.skipif(ON_STOCK_TORCH, reason="refused on this stack")
def test_hybrid_sharding_over_two_nodes_equals_the_plain_loop(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))
    job = train(config, SMALL_BUDGET, "fsdp_config.sharding_strategy=HYBRID_SHARD", ranks=4, ranks_per_node=2)

    assert_equals_plain_loop(job, saved_model("llama"))


@pytest.mark.skipif(not ON_STOCK_TORCH, reason="works on this stack")
def test_hybrid_sharding_is_refused_where_gloo_cannot_average(saved_model, tmp_path):
    with pytest.raises(ConfigError, match=r"HYBRID_SHARD does not work .*`llmft-install`"):
        train(job_config(tmp_path, saved_model("llama")), "fsdp_config.sharding_strategy=HYBRID_SHARD", ranks=2)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gemma2", "bloom"])
@pytest.mark.parametrize(
    "setting",
    [
        "packing=false",
        "fused_loss=false",
        "device_train_microbatch_size=2",
        "device_train_microbatch_tokens=5",
        "fsdp_config.wrap=[]",
        "fsdp_config.activation_checkpointing=true",
    ],
)
def test_no_speed_setting_changes_the_result(setting, family, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model(family)), setting, ranks=2)

    assert_equals_plain_loop(job, saved_model(family))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks", "recompute"), [("llama", 2, True), ("codegen", 1, False)])
def test_compiled_blocks_equal_the_plain_loop(family, ranks, recompute, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model(family))
    job = train(config, "compile=true", f"fsdp_config.activation_checkpointing={recompute}", ranks=ranks)

    assert job.fast_paths.compiled
    assert_equals_plain_loop(job, saved_model(family))


@pytest.mark.sweep
@pytest.mark.parametrize("recompute", [False, True])
def test_the_experts_balancing_loss_is_transformers_own_and_is_logged_apart(recompute, tmp_path):
    tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5).save_pretrained(tmp_path / "model")
    rows = [{"input_ids": row["input_ids"]} for row in token_rows(3)]
    settings = ["device_train_microbatch_size=1", f"fsdp_config.activation_checkpointing={recompute}"]
    job = train(job_config(tmp_path, tmp_path / "model", rows), *settings, "packing=false", ranks=2)

    model, inputs = load_plain(tmp_path / "model"), [torch.tensor([row["input_ids"]]) for row in rows]
    shares = torch.tensor([ids.numel() - 1.0 for ids in inputs]) / job.steps[0]["target_tokens"]
    outputs = [model(input_ids=ids, labels=ids) for ids in inputs]
    total, balancing = (shares @ torch.stack([output[name] for output in outputs]) for name in ("loss", "aux_loss"))
    total.backward()
    gradients = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in model.named_parameters()}
    assert job.steps[0]["aux_loss"] == pytest.approx(balancing.item(), abs=1e-5)
    assert job.steps[0]["loss"] == pytest.approx((total - 0.5 * balancing).item(), abs=1e-5)
    assert relative_distance(job.gradients[0], gradients) < 1e-5
