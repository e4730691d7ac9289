"""The LoRA layer of compiled runs, against peft's."""

import copy
import functools

import peft
import pytest
import torch
from torch import nn
from torch._functorch._aot_autograd.autograd_cache import check_cacheable

from llmft.model.lora.fused_layer import FusedLoraLinear, finding_siblings, fuse_adapters
from llmft.model.lora.nf4 import NF4Linear
from llmft.runtime import ConfigError
from tests.model.lora.test_lora import Observed, assert_gives_the_live_logits, plain_peft_steps, with_lora
from tests.support.jobs import job_config, train
from tests.support.reference import load_plain, nf4_rounded, relative_distance


def _results(model, states):
    torch.manual_seed(1)
    output = model(states)
    leaves = [states, *(weight for weight in model.parameters() if weight.requires_grad)]
    return [output, *torch.autograd.grad(output.square().sum(), leaves)]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("settings", [{}, {"lora_dropout": 0.5}, {"use_rslora": True}, {"use_dora": True}])
def test_outputs_and_gradients_are_pefts(settings, has_bias):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["0"], init_lora_weights=False, **settings)
    plain = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(10, 6, has_bias)))
    fused, states = copy.deepcopy(plain), torch.randn(2, 5, 10, requires_grad=True)

    fuse_adapters(fused)

    assert isinstance(fused[0], FusedLoraLinear) == ("use_dora" not in settings)
    for ours, theirs in zip(_results(fused, states), _results(plain, states), strict=True):
        assert relative_distance({0: ours}, {0: theirs}) < 1e-6


class ThreeReaders(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(10, 6), nn.Linear(10, 4, bias=False), nn.Linear(10, 3)
        self.between = between

    def forward(self, states):
        states = states.clone()
        return torch.cat([self.first(states), self.second(states), self.third(self.between(states))], -1)


def _three_readers(between, in_nf4=()):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=3, rank_pattern={"second": 2}, target_modules=["first", "second", "third"], init_lora_weights=False
    )
    plain = peft.inject_adapter_in_model(config, ThreeReaders(between))
    fused = copy.deepcopy(plain)
    for name in in_nf4:
        ours, theirs = getattr(fused, name), getattr(plain, name).base_layer
        ours.base_layer, theirs.weight.data = NF4Linear(theirs, torch.device("cpu")), nf4_rounded(theirs.weight.data)
        ours.base_layer.bias = copy.deepcopy(theirs.bias)
    with finding_siblings([fused]), torch.no_grad():
        fused(torch.randn(2, 10))
    fuse_adapters(fused)
    return plain, fused


@pytest.mark.parametrize(("between", "joined"), [(nn.Identity(), 3), (nn.Tanh(), 2)])
@pytest.mark.parametrize("changes_later", [False, True])
@pytest.mark.parametrize("in_nf4", [(), ("first", "second", "third"), ("second",)])
def test_layers_that_read_one_tensor_are_joined_and_give_pefts_results(between, joined, changes_later, in_nf4):
    (plain, fused), states = _three_readers(between, in_nf4), torch.randn(2, 5, 10, requires_grad=True)
    if changes_later:
        plain.between = fused.between = nn.Sigmoid()

    assert len(fused.first.siblings.layers) == joined
    for ours, theirs in zip(_results(fused, states), _results(plain, states), strict=True):
        assert relative_distance({0: ours}, {0: theirs}) < 1e-6
    assert fused.first.siblings.waiting is None


@pytest.mark.sweep
@pytest.mark.parametrize("trains", [True, False])
def test_joined_and_single_layers_are_traced_as_one_graph_that_the_compiler_can_cache(trains):
    (plain, fused), states = _three_readers(nn.Tanh(), ["third"]), torch.randn(2, 5, 10)

    def backend(graph, inputs):
        check_cacheable(graph)
        return graph

    with torch.set_grad_enabled(trains):
        torch.testing.assert_close(torch.compile(fused, backend=backend, fullgraph=True)(states), plain(states))


def test_a_layer_whose_input_was_changed_in_place_is_not_joined():
    _, fused = _three_readers(nn.ReLU(inplace=True))

    assert fused.third.siblings is None


def test_a_disabled_adapter_adds_nothing():
    config = peft.LoraConfig(r=3, target_modules=["0"], init_lora_weights=False)
    model, states = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(10, 6))), torch.randn(5, 10)
    fuse_adapters(model)

    model[0].enable_adapters(False)

    assert torch.equal(model(states), model[0].base_layer(states))


class Traced(Observed):
    """Through the compiler's tracing, without the minutes that its C++ would take."""

    def run(self):
        torch.compile = functools.partial(torch.compile, backend="aot_eager")
        super().run()

    def build_optimizer(self, model):
        assert sum(isinstance(layer, FusedLoraLinear) for layer in model.modules()) == 14
        joined = [len(layer.siblings.layers) for layer in model.modules() if getattr(layer, "siblings", None)]
        assert joined == [3, 3, 3, 2, 2] * 2
        return super().build_optimizer(model)


@pytest.mark.slow(ci="nf4")
@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_a_compiled_sharded_run_equals_plain_peft(quantization, saved_model, tmp_path):
    config, base = with_lora(job_config(tmp_path, saved_model("llama")), quantization), load_plain(saved_model("llama"))
    job = train(config, "compile=true", "packing=false", ranks=2, recipe=Traced)
    for layer in base.base_model.modules() if quantization else ():
        if isinstance(layer, nn.Linear):
            layer.weight.data = nf4_rounded(layer.weight.data)

    assert job.fast_paths.compiled, job.fast_paths.description
    plain_peft_steps(base, job, {})
    assert_gives_the_live_logits(load_plain(job.folder / "hf"), job)


class WronglyFused(Observed):
    def run(self):
        torch.compile = lambda function, **options: function
        FusedLoraLinear.forward = lambda self, x: 2 * self.base_layer(x)
        super().run()


def test_a_fused_layer_that_gives_other_results_is_not_used(saved_model, tmp_path):
    config = with_lora(job_config(tmp_path, saved_model("llama")))

    with pytest.raises(ConfigError, match="a compiled LlamaDecoderLayer gives other results"):
        train(config, "compile=true", recipe=WronglyFused)
