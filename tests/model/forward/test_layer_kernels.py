"""Which layers go on our kernels, and that a model then gives its own results."""

import copy
import inspect
import types

import peft
import pytest
import torch
from torch import nn

from llmft.model.checks.layer_kinds import cover, layers_for_kernels
from llmft.model.forward import layer_kernels
from llmft.model.forward.layer_kernels import GatedMlp, Norm, Rotary, put_on_kernels
from llmft.model.lora.fused_layer import fuse_adapters
from llmft.sharding.blocks import find_blocks
from tests.support.interpreter import interpreted
from tests.support.models import needs_current, tiny_model
from tests.support.reference import relative_distance

pytestmark = needs_current
MLP = ("gate_proj", "up_proj", "down_proj")


def with_adapter(model, **settings):
    config = peft.LoraConfig(r=4, lora_alpha=7, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.inject_adapter_in_model(config, model)


@pytest.mark.parametrize(
    ("family", "kinds", "is_covered"),
    [
        ("llama", {Norm(1e-6, 0), Rotary, GatedMlp(MLP, is_gelu=False)}, True),
        ("gemma2", {Norm(1e-6, 1), Rotary, GatedMlp(MLP, is_gelu=True)}, True),
        ("mixtral", {Norm(1e-5, 0), Rotary}, False),
        # Its norms subtract the mean, and it turns neighbouring values.
        ("cohere", {GatedMlp(MLP, is_gelu=False)}, False),
        ("opt", set(), False),
    ],
)
def test_layers_are_told_by_what_they_compute(family, kinds, is_covered):
    layers = layers_for_kernels(model := tiny_model(family))

    assert {Rotary if isinstance(kind, Rotary) else kind for kind in layers.values()} == kinds
    assert cover(layers, list(find_blocks(model).values())) == is_covered


@pytest.mark.parametrize(
    ("settings", "is_covered"), [({}, True), ({"lora_dropout": 0.1}, False), ({"use_dora": True}, False)]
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
        (lambda m, x: m.c(m.a(x) * SILU(m.b(x))), GatedMlp(("b", "a", "c"), is_gelu=False)),
        (lambda m, x: m.c(SILU(m.a(x).clamp(max=1000)) * m.b(x)), None),
        (lambda m, x: m.c(nn.functional.gelu(m.a(x)) * m.b(x)), None),
        (lambda m, x: m.c(SILU(m.a(x)) * m.b(x)).mul_(1.001), None),
        (lambda m, x: m.c(SILU(m.a(1.001 * x)) * m.b(x)), None),
        (lambda m, x: m.c(m.drop(SILU(m.a(x)) * m.b(x))), None),
        (lambda m, x: nn.functional.dropout(m.c(SILU(m.a(x)) * m.b(x)), 0.01, m.training), None),
    ],
)
def test_an_mlp_that_differs_even_slightly_or_in_training_alone_stays_as_it_is(formula, kind):
    mlp = Mlp(formula).eval()

    assert layers_for_kernels(mlp).get(mlp) == kind
    assert not any(part.training for part in mlp.modules())


def test_a_layer_with_a_forward_of_its_own_stays_as_it_is():
    mlp = tiny_model("llama").model.layers[0].mlp
    mlp.forward = types.MethodType(type(mlp).forward, mlp)

    assert not layers_for_kernels(mlp)


def _gradients(model):
    ids = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return dict(zip(weights, torch.autograd.grad(model(ids, labels=ids).loss, list(weights.values())), strict=True))


def _on_a_cpu(family, has_adapter, variant):
    """The distance from the model's own gradients, and the kernels' steps that backward took."""
    layer_kernels._suit = lambda inputs: len(inputs) == 1
    own = with_adapter(tiny_model(family)) if has_adapter else tiny_model(family)
    ours, function = copy.deepcopy(own), inspect.getmodule(own).apply_rotary_pos_emb
    put_on_kernels(layers_for_kernels(ours))
    fuse_adapters(ours)
    for block in ours.model.layers if variant == "compiled" else ():
        block.forward = torch.compile(block.forward, dynamic=True, fullgraph=True)
    for model in (own, ours) if variant == "hooked" else ():
        for block in model.model.layers:
            block.mlp.act_fn.register_forward_hook(lambda layer, inputs, output: 2 * output)
    with torch.profiler.profile() as profile:
        actual = _gradients(ours)
    assert inspect.getmodule(own).apply_rotary_pos_emb is function
    steps = {event.name for event in profile.events()} & {"_Norm", "_Rotary", "_Gated", "llmft::adapted_gate_backward"}
    return relative_distance(actual, _gradients(own)), steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "has_adapter", "variant", "steps"),
    [
        ("gemma2", False, None, {"_Norm", "_Rotary", "_Gated"}),
        ("llama", True, None, {"_Norm", "_Rotary", "llmft::adapted_gate_backward"}),
        ("llama", True, "hooked", {"_Norm", "_Rotary"}),
        ("llama", True, "compiled", {"_Norm", "llmft::adapted_gate_backward"}),
    ],
)
def test_a_model_on_kernels_has_its_own_gradients(family, has_adapter, variant, steps, monkeypatch):
    distance, taken = interpreted(monkeypatch, _on_a_cpu, family, has_adapter, variant)

    assert distance < 1e-5
    assert taken == steps
