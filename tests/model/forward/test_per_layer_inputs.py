"""Inputs that a model deals out to its layers get one gradient, with the same values."""

import copy

import torch

import llmft
from tests.support.models import needs_current, tiny_model
from tests.support.reference import relative_distance


def _gradients_and_selections(model):
    ids = torch.arange(3, 20)[None]
    with torch.profiler.profile(record_shapes=True) as profile:
        model(ids, labels=ids, use_cache=False).loss.backward()
    selections = [
        each for each in profile.events() if each.name == "aten::select_backward" and len(each.input_shapes[0]) == 3
    ]
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}, len(selections)


@needs_current
def test_no_layer_makes_a_gradient_of_all_layers_size():
    plain = tiny_model("gemma4_text")
    (ours, few), (expected, many) = map(_gradients_and_selections, [llmft.CausalLM(copy.deepcopy(plain)).model, plain])

    assert many - few == plain.config.num_hidden_layers
    assert relative_distance(ours, expected) < 1e-5
