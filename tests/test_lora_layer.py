"""The LoRA layer of compiled runs, against peft's."""

import copy

import peft
import pytest
import torch
from torch import nn

from llmft.model.lora_layer import FusedLoraLinear, fuse_adapters
from tests.support.reference import relative_distance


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

    fuse_adapters([fused])

    assert isinstance(fused[0], FusedLoraLinear) == ("use_dora" not in settings)
    for ours, theirs in zip(_results(fused, states), _results(plain, states), strict=True):
        assert relative_distance({0: ours}, {0: theirs}) < 1e-6


def test_a_disabled_adapter_adds_nothing():
    config = peft.LoraConfig(r=3, target_modules=["0"], init_lora_weights=False)
    model, states = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(10, 6))), torch.randn(5, 10)
    fuse_adapters([model])

    model[0].enable_adapters(False)

    assert torch.equal(model(states), model[0].base_layer(states))
