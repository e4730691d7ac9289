"""Which blocks leave their residual sums to the norms' kernels, and that a model then gives its own results."""

import copy

import pytest
import torch
from torch import nn

from llmft.activations.checkpointing import Savings, allow_recomputing, save_memory
from llmft.model.checks.layer_kinds import layers_for_kernels
from llmft.model.checks.residual import find_residuals
from llmft.model.forward import layer_kernels
from llmft.model.forward.fast_paths import FastPaths
from llmft.objectives.language_model import CausalLM
from llmft.sharding.apply import apply_fsdp_plan
from llmft.sharding.plan import build_fsdp_plan
from tests.model.forward.test_layer_kernels import doubled, gradients_of, with_adapter
from tests.support.interpreter import interpreted
from tests.support.models import needs_current, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

pytestmark = needs_current
PARTS = "input_layernorm", "self_attn", "post_attention_layernorm", "mlp"


def _residuals(model):
    return find_residuals(model.model.layers, layers_for_kernels(model))


@pytest.mark.parametrize(
    ("family", "settings", "is_usual"),
    [
        ("llama", {}, True),
        ("qwen3", {}, True),
        ("gemma2", {}, False),
        ("cohere", {}, False),
        ("granite", {"residual_multiplier": 0.999}, False),
    ],
)
def test_only_blocks_of_the_usual_plan_are_found(family, settings, is_usual):
    model = tiny_model(family, **settings)

    assert [each.names for each in _residuals(model).values()] == [PARTS] * len(model.model.layers) * is_usual


@pytest.mark.parametrize(
    ("change", "extra", "module", "is_usual"),
    [
        (lambda block, states: states, {}, "transformers.novel", True),
        (lambda block, states: states, {}, "my_project", False),
        (lambda block, states: states, {"window": 3}, "transformers.novel", False),
        (lambda block, states: states.clamp(max=65504), {}, "transformers.novel", False),
        (lambda block, states: nn.functional.dropout(states, 0.01, block.training), {}, "transformers.novel", False),
    ],
)
def test_a_block_that_differs_slightly_or_is_the_users_own_stays_as_it_is(change, extra, module, is_usual, monkeypatch):
    def forward(block, states, **options):
        states = states + block.self_attn(block.input_layernorm(states), **options, **extra)[0]
        return change(block, states + block.mlp(block.post_attention_layernorm(states)))

    model, forward.__module__ = tiny_model("llama").eval(), module
    monkeypatch.setattr(type(model.model.layers[0]), "forward", forward)

    assert bool(_residuals(model)) == is_usual


def _found_when_sharded():
    torch.distributed.init_process_group("gloo")
    model = CausalLM(tiny_model("llama"))
    apply_fsdp_plan(model, build_fsdp_plan(model.model, world_size=2, ranks_per_node=2), torch.device("cpu"))
    return len(_residuals(model.model))


def test_sharded_blocks_are_found():
    assert run_ranks(2, _found_when_sharded) == [2, 2]


def _with_sums_in_norms(own, recomputed=0):
    layer_kernels._suit = lambda inputs: len(inputs) == 1
    blocks = (ours := copy.deepcopy(own)).model.layers
    allow_recomputing(blocks)
    save_memory(blocks, Savings(recomputed))
    CausalLM(ours).use(FastPaths(layers=layers_for_kernels(ours), residuals=_residuals(ours)), blocks)
    return ours


def _on_a_cpu(has_adapter, recomputed, hooked):
    """The distance from the model's own gradients, and the sums that backward has left to torch."""
    own = with_adapter(tiny_model("llama")) if has_adapter else tiny_model("llama")
    ours = _with_sums_in_norms(own, recomputed)
    for model in (own, ours) if hooked else ():
        doubled(model.model.layers[1].get_submodule(hooked))
    with torch.profiler.profile() as profile:
        actual = gradients_of(ours)
    return relative_distance(actual, gradients_of(own)), sum(each.name == "AddBackward0" for each in profile.events())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_adapter", "recomputed", "hooked", "sums"),
    [(False, 0, None, 2), (True, 2, None, 2), (True, 0, "mlp", 2), (False, 1, "post_attention_layernorm", 3)],
)
def test_a_model_has_its_own_gradients_and_skips_no_hook(has_adapter, recomputed, hooked, sums, monkeypatch):
    distance, taken = interpreted(monkeypatch, _on_a_cpu, has_adapter, recomputed, hooked)

    assert distance < 1e-5
    assert taken == sums


def _heard_by_a_global_hook():
    ours, heard = _with_sums_in_norms(with_adapter(tiny_model("llama"))), set()
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: heard.add(layer) or None):
        gradients_of(ours)
    block = ours.model.layers[0]
    return [part in heard for part in (block.input_layernorm, block.mlp.act_fn, block.mlp.up_proj.base_layer)]


@pytest.mark.slow
def test_a_hook_on_every_module_hears_those_that_kernels_would_stand_in_for(monkeypatch):
    assert interpreted(monkeypatch, _heard_by_a_global_hook) == [True] * 3


def _of_a_copy_with_transformers_checkpointing():
    """The distance from the model's own gradients, and how often a block's MLP has run."""
    ours, calls = _with_sums_in_norms(own := tiny_model("llama")), []
    copied = copy.deepcopy(ours).train()
    nn.init.normal_(ours.model.layers[0].mlp.up_proj.weight)
    distance = relative_distance(gradients_of(copied), gradients_of(own))
    copied.gradient_checkpointing_enable()
    copied.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    gradients_of(copied)
    return distance, len(calls)


@pytest.mark.slow
def test_a_copy_runs_its_own_blocks_and_transformers_may_recompute_them(monkeypatch):
    distance, calls = interpreted(monkeypatch, _of_a_copy_with_transformers_checkpointing)

    assert distance < 1e-5
    assert calls == 2
