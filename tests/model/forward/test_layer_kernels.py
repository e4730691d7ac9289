"""Which layers go on our kernels, and that a model then gives its own results."""

import copy
import functools
import inspect
import types
import weakref
from unittest import mock

import peft
import pytest
import torch
from torch import nn

from llmft.activations.checkpointing import recomputed
from llmft.kernels import adapted_mlp
from llmft.model.checks.layer_kinds import cover, layers_for_kernels
from llmft.model.forward import layer_kernels
from llmft.model.forward.layer_kernels import GatedMlp, Norm, Rotary, put_on_kernels
from llmft.model.lora.fused_layer import fuse_adapters
from llmft.sharding.blocks import find_blocks
from tests.support.interpreter import interpreted
from tests.support.models import needs_current, tiny_model
from tests.support.reference import relative_distance

pytestmark = needs_current


def _in_short(kind):
    if isinstance(kind, GatedMlp):
        assert kind.names == ("gate_proj", "up_proj", "down_proj")
        return "gelu" if kind.is_gelu else "silu"
    return "rotary" if isinstance(kind, Rotary) else kind


def with_adapter(model, r=4, **settings):
    config = peft.LoraConfig(r=r, lora_alpha=7, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.inject_adapter_in_model(config, model)


@pytest.mark.parametrize(
    ("family", "kinds", "is_covered"),
    [
        ("llama", {Norm(1e-6, 0), "rotary", "silu"}, True),
        ("gemma2", {Norm(1e-6, 1), "rotary", "gelu"}, True),
        ("mixtral", {Norm(1e-5, 0), "rotary"}, False),
        # Its norms subtract the mean, and it turns neighbouring values.
        ("cohere", {"silu"}, False),
        ("opt", set(), False),
    ],
)
def test_layers_are_told_by_what_they_compute(family, kinds, is_covered):
    layers = layers_for_kernels(model := tiny_model(family))

    assert set(map(_in_short, layers.values())) == kinds
    assert cover(layers, list(find_blocks(model).values())) == is_covered


@pytest.mark.parametrize(
    ("settings", "is_covered"),
    [({}, True), ({"lora_dropout": 0.1}, False), ({"use_dora": True}, False), ({"r": 64}, False)],
)
def test_adapters_that_the_compiler_would_speed_up_are_not_covered(settings, is_covered):
    model = with_adapter(tiny_model("llama"), **settings)

    assert cover(layers_for_kernels(model), list(find_blocks(model).values())) == is_covered


class Mlp(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.c, self.drop = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4), nn.Dropout(0.01)
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x)


SILU = nn.functional.silu


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        (lambda m, x: m.c(SILU(m.b(x)) * m.a(x)), GatedMlp(("b", "a", "c"), False, (("drop", nn.Dropout),))),
        (lambda m, x: m.c(SILU(m.a(x).clamp(max=1000)) * m.b(x)), None),
        (lambda m, x: m.c(nn.functional.gelu(m.a(x)) * m.b(x)), None),
        (lambda m, x: m.c(SILU(m.a(x)) * m.b(x)).mul_(1.001), None),
        (lambda m, x: m.c(SILU(m.a(1.001 * x)) * m.b(x)), None),
        (lambda m, x: m.c(m.drop(SILU(m.a(x)) * m.b(x))), None),
        (lambda m, x: nn.functional.dropout(m.c(SILU(m.a(x)) * m.b(x)), 0.01, m.training), None),
    ],
)
def test_an_mlp_that_differs_even_slightly_or_in_training_alone_stays_as_it_is(formula, kind, monkeypatch):
    monkeypatch.setattr(Mlp.forward, "__module__", "transformers.models.novel")
    mlp = Mlp(formula).eval()

    assert layers_for_kernels(mlp).get(mlp) == kind
    assert not any(part.training for part in mlp.modules())


def test_a_users_own_code_stays_as_it_is():
    mlp = tiny_model("llama").model.layers[0].mlp
    mlp.forward = types.MethodType(type(mlp).forward, mlp)

    assert not layers_for_kernels(mlp)
    assert not layers_for_kernels(Mlp(lambda m, x: m.c(SILU(m.a(x)) * m.b(x))))


def gradients_of(model):
    ids = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(weights, torch.autograd.grad(model(ids, labels=ids).loss, list(weights.values())), strict=True))


def doubled(layer):
    layer.register_forward_hook(lambda layer, inputs, output: 2 * output)


LATER_CHANGES = {
    "hooked activation": lambda mlp: doubled(mlp.act_fn),
    "hooked base": lambda mlp: doubled(mlp.up_proj.base_layer),
    "other activation": lambda mlp: setattr(mlp, "act_fn", nn.ReLU()),
    "other forward": lambda mlp: setattr(mlp.up_proj, "forward", lambda x, own=mlp.up_proj.forward: 2 * own(x)),
}


def _on_a_cpu(family, has_adapter, variant):
    """The distance from the model's own gradients, and the kernels' steps that backward took."""
    layer_kernels._suit = lambda inputs: len(inputs) == 1
    own = with_adapter(tiny_model(family)) if has_adapter else tiny_model(family)
    ours, function = copy.deepcopy(own), inspect.getmodule(own).apply_rotary_pos_emb
    put_on_kernels(layers_for_kernels(ours))
    fuse_adapters(ours)
    for block in ours.model.layers if variant == "compiled" else ():
        block.forward = torch.compile(block.forward, dynamic=True, fullgraph=True)
    for model in (own, ours) if variant in LATER_CHANGES else ():
        for block in model.model.layers:
            LATER_CHANGES[variant](block.mlp)
    with torch.profiler.profile() as profile:
        actual = gradients_of(ours)
    assert inspect.getmodule(own).apply_rotary_pos_emb is function
    steps = {event.name for event in profile.events()} & {"_Norm", "_Rotary", "_Gated", "llmft::adapted_gate_backward"}
    return relative_distance(actual, gradients_of(own)), steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "has_adapter", "variant", "steps"),
    [
        ("gemma2", False, None, {"_Norm", "_Rotary", "_Gated"}),
        ("llama", True, None, {"_Norm", "_Rotary", "llmft::adapted_gate_backward"}),
        ("llama", True, "hooked activation", {"_Norm", "_Rotary"}),
        ("llama", True, "other activation", {"_Norm", "_Rotary"}),
        ("llama", True, "hooked base", {"_Norm", "_Rotary", "_Gated"}),
        ("llama", True, "other forward", {"_Norm", "_Rotary", "_Gated"}),
        ("llama", True, "compiled", {"_Norm", "llmft::adapted_gate_backward"}),
    ],
)
def test_a_model_on_kernels_has_its_own_gradients(family, has_adapter, variant, steps, monkeypatch):
    distance, taken = interpreted(monkeypatch, _on_a_cpu, family, has_adapter, variant)

    assert distance < 1e-5
    assert taken == steps


def _norm_before_adapters(family, is_edited):
    """The gradients' distance from the model's own, and whether the norm's output has outlived its readers."""
    layer_kernels._suit = lambda inputs: True
    own = with_adapter(tiny_model(family)).model.layers[0]
    nn.init.normal_(own.input_layernorm.weight)
    put_on_kernels(layers_for_kernels(ours := copy.deepcopy(own)))
    fuse_adapters(ours)
    states, gradients = 30 * torch.randn(2, 5, own.hidden_size, requires_grad=True), []
    for block in (own, ours):
        normed = block.input_layernorm(states)
        normed = normed.mul_(3) if is_edited else normed
        loss = block.self_attn.q_proj(normed).square().sum() + block.mlp(normed).square().sum()
        storage = weakref.ref(normed.untyped_storage())
        del normed
        is_kept = storage() is not None
        loss.backward(inputs=[weight for weight in block.parameters() if weight.requires_grad])
        gradients.append({name: each.grad for name, each in block.named_parameters() if each.grad is not None})
    return relative_distance(*gradients), is_kept


@pytest.mark.slow
@pytest.mark.parametrize(("family", "is_edited"), [("llama", False), ("gemma2", False), ("llama", True)])
def test_adapters_keep_a_norms_output_only_if_it_has_been_edited(family, is_edited, monkeypatch):
    distance, is_kept = interpreted(monkeypatch, _norm_before_adapters, family, is_edited)

    assert distance < 1e-5
    assert is_kept == is_edited


def _norm_before_an_offloaded_checkpoint():
    """As an encoder's last norm is for the decoder's blocks."""
    layer_kernels._suit = lambda inputs: True
    put_on_kernels(layers_for_kernels(block := with_adapter(tiny_model("llama")).model.layers[0]))
    fuse_adapters(block)
    states, layer, gradients = torch.randn(5, block.hidden_size, requires_grad=True), block.self_attn.q_proj, []
    for run in (layer, functools.partial(recomputed, layer, None)):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            output = run(block.input_layernorm(states))
        gradients.append(dict(enumerate(torch.autograd.grad(output.square().sum(), layer.lora_A["default"].weight))))
    return relative_distance(*gradients)


@pytest.mark.slow
def test_a_checkpoint_may_get_a_copy_of_a_norms_output(monkeypatch):
    assert interpreted(monkeypatch, _norm_before_an_offloaded_checkpoint) < 1e-5


def _last_products_of_a_recomputed_mlp():
    layer_kernels._suit = lambda inputs: True
    mlp = with_adapter(tiny_model("llama")).model.layers[0].mlp
    put_on_kernels(layers_for_kernels(mlp))
    fuse_adapters(mlp)
    states = torch.randn(5, mlp.hidden_size, requires_grad=True)
    [expected] = torch.autograd.grad(mlp(states).square().sum(), states)
    with mock.patch.object(adapted_mlp, "forward_product_into", wraps=adapted_mlp.forward_product_into) as finished:
        [actual] = torch.autograd.grad(recomputed(mlp, None, states).square().sum(), states)
    assert torch.equal(actual, expected)
    return finished.call_count


@pytest.mark.slow
def test_a_recomputed_mlp_leaves_its_last_product_out(monkeypatch):
    assert interpreted(monkeypatch, _last_products_of_a_recomputed_mlp) == 1
