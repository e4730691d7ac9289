"""Whatever a block keeps, the gradients are the same, and each saving does save."""

import dataclasses
import weakref

import numpy as np
import pytest
import torch

from llmft import load_config
from llmft.activations import offload
from llmft.activations.checkpointing import Savings, allow_recomputing, allow_shortcuts, save_memory
from llmft.batches.sample import Sample, TokenSequence
from llmft.kernels import plain_attention
from llmft.memory.advice import is_short_of_memory
from llmft.memory.forecast import expected_footprint
from llmft.model.checks.last_mlp import largest_part
from llmft.model.checks.tiles import may_have_tiles
from llmft.runtime import compat
from llmft.sharding.blocks import find_blocks
from llmft.sharding.plan import build_fsdp_plan
from tests.model.lora.test_lora import with_lora
from tests.model.test_fast_paths import choose
from tests.support.jobs import assert_equals_plain_loop, job_config, train
from tests.support.models import HYBRID_FAMILIES, VOCAB_SIZE, needs_current, tiny_model
from tests.support.reference import plain_loss, relative_distance
from tests.support.saving import peak_bytes, saving

ALL = {"recomputed": 4, "offloaded": 4, "is_tiled": True, "keeping_attention": 1}
pytestmark = needs_current


def prepared(family, length, **sizes):
    model, paths = choose(tiny_model(family, **sizes), longest=length)
    allow_recomputing(blocks := list(find_blocks(model.model).values()))
    allow_shortcuts(paths.shortcuts)
    ids = np.random.RandomState(0).randint(3, VOCAB_SIZE, length)
    batch = model.train().collate([Sample((TokenSequence(ids, ids),))])

    def step(**savings):
        model.zero_grad()
        save_memory(blocks, Savings(**savings))
        model(batch)["loss"].backward()
        return gradients_of(model.model)

    return model, step, {"input_ids": ids.tolist(), "labels": ids.tolist()}


def gradients_of(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.sweep(quick="gpt_oss")
@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "opt", "gpt2", "bloom", "gpt_oss", "llama4_text", *HYBRID_FAMILIES]
)
def test_all_savings_together_leave_the_plain_gradients(family):
    (model, step, row), plain = prepared(family, 45), tiny_model(family)
    plain.set_attn_implementation("eager")
    plain_loss(plain, [row])[0].backward()

    assert all(own.tiled_parts for own in model.paths.shortcuts.values())
    assert relative_distance(step(**ALL), gradients_of(plain)) < 1e-5


@pytest.mark.parametrize(("family", "noise"), [("mixtral", 0.0), ("mixtral", 1e-9), ("llama4_text", 0.0)])
def test_experts_take_tiles_of_several_rows_and_may_add_noise_in_place(family, noise):
    model, _, row = prepared(family, 45, router_jitter_noise=noise)
    ids, plain = torch.tensor([row["input_ids"], row["input_ids"][::-1]]), tiny_model(family)
    save_memory(model.model.model.layers, Savings(**ALL))
    for each in (model.model, plain):
        each(ids, labels=ids, use_cache=False).loss.backward()

    assert relative_distance(gradients_of(model.model), gradients_of(plain)) < 1e-5


@pytest.mark.sweep(quick="bloom")
@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "opt", "gpt2", "bloom", "mixtral", "gpt_oss", "llama4_text", *HYBRID_FAMILIES]
)
def test_the_guess_about_tiles_is_the_checks_verdict(family):
    shortcuts = prepared(family, 45)[0].paths.shortcuts

    verdict = any(largest_part(block) in own.tiled_parts for block, own in shortcuts.items())
    assert may_have_tiles(list(shortcuts)) == verdict


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "has_tiles"), [("llama", True), ("opt", False)])
def test_a_budget_counts_on_tiles_only_where_the_mlp_takes_them(family, has_tiles, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model(family)), "max_device_memory=1KiB")

    assert ("MLPs in tiles" in job.output) == has_tiles


@pytest.mark.parametrize(
    ("host", "limit", "is_short"), [(2**40, None, False), (2**40, "1KiB", True), (1, "80GiB", True)]
)
def test_tiles_are_tried_where_the_host_or_the_limit_is_short(host, limit, is_short, tmp_path):
    config, model = load_config(job_config(tmp_path, "model") | {"max_device_memory": limit}), tiny_model("llama")
    footprint = expected_footprint(config, model, build_fsdp_plan(model), torch.device("cpu"), 0, 100)

    assert is_short_of_memory(config, dataclasses.replace(footprint, host_memory=host)) == is_short


def test_dropout_draws_the_same_masks_when_a_tile_is_computed_again():
    model, step, _ = prepared("gpt2", 45, resid_pdrop=0.3)
    weight = model.model.transformer.h[0].mlp.c_fc.bias
    direction, losses = torch.randn_like(weight), []
    model.register_forward_hook(lambda *call: losses.append(call[-1]["loss"].item()))
    for shift in (0.01, -0.02, 0.01):
        weight.data += shift * direction
        torch.manual_seed(0)
        step(**ALL)

    assert (weight.grad @ direction).item() == pytest.approx((losses[0] - losses[1]) / 0.02, rel=0.02)


def test_tiles_keep_an_mlps_activations_out_of_the_peak():
    _, step, _ = prepared("llama", 2048, intermediate_size=1024, max_position_embeddings=2048)
    whole, tiled = (peak_bytes(lambda own=own: step(recomputed=2, is_tiled=own)) for own in (False, True))

    assert tiled < whole / 3


def test_each_input_but_the_last_has_left_by_the_end_of_forward_and_its_buffer_is_used_again(monkeypatch):
    model, step, _ = prepared("llama", 45, num_hidden_layers=4)
    made, inputs, alive = [], [], []
    monkeypatch.setattr(
        offload, "pinned_zeros", lambda *sizes: made.append(sizes) or torch.zeros(*sizes[:1], dtype=sizes[1])
    )
    for block in model.model.model.layers[1:]:
        block.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    model.register_forward_hook(lambda *call: alive.append([own() is not None for own in inputs[-3:]]))
    for _ in range(2):
        step(recomputed=4, offloaded=4)

    assert alive == [[False, False, True]] * 2
    assert made == [([45 * 32 * 4], torch.uint8)] * 4


def test_attention_that_is_kept_is_computed_once():
    _, step, _ = prepared("llama", 45)

    def attentions(**savings):
        with torch.profiler.profile() as profile:
            step(**savings)
        events = (event for event in profile.events() if event.name.endswith("flash_attention_for_cpu"))
        return sum(any(child.name == "aten::empty" for child in event.cpu_children) for event in events)

    assert [attentions(recomputed=2, keeping_attention=count) for count in range(3)] == [4, 3, 2]


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "mistral"])
def test_torchs_attention_holds_no_square_of_the_length(family, monkeypatch):
    monkeypatch.setattr(plain_attention, "QUERIES_AT_ONCE", 50)
    sizes = {"max_position_embeddings": 2048, "sliding_window": 70}
    (_, step, row), plain, shapes = prepared(family, 333, **sizes), tiny_model(family, **sizes), set()
    plain.set_attn_implementation("eager")
    plain_loss(plain, [row])[0].backward()

    def note(name, run, options):
        shapes.add(getattr(output := run(), "shape", ()))
        return output

    with compat.Intercepting(note):
        gradients = step()

    assert max(sum(side >= 333 for side in shape) for shape in shapes) == 1
    assert relative_distance(gradients, gradients_of(plain)) < 1e-5


@pytest.mark.sweep(ci="2")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_with_all_savings_equals_the_plain_loop(ranks, saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), ranks=ranks, recipe=saving(**ALL))

    assert_equals_plain_loop(job, saved_model("llama"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "adapter", "skips"),
    [
        ("llama", None, True),
        ("llama", {"quantization": "nf4"}, True),
        ("llama", {"quantization": "nf4", "lora_dropout": 1e-12}, True),
        ("qwen3_moe", {}, True),
        ("opt", {}, True),
        ("gemma2", None, False),
    ],
)
def test_a_compiled_block_is_recomputed_without_the_products_that_no_gradient_needs(
    family, adapter, skips, saved_model, tmp_path
):
    config = job_config(tmp_path, saved_model(family))
    config = config if adapter is None else with_lora(config, **adapter)
    job = train(config, "compile=true", recipe=saving(recomputed=2))
    plain = train(config, f"save_folder={tmp_path / 'plain'}")

    assert list(map(bool, job.probe)) == [skips] * 2
    assert max(map(relative_distance, job.gradients, plain.gradients)) < 1e-5
