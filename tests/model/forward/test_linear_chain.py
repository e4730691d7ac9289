"""Trained linear layers that read one tensor, against torch's own."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from llmft.model.forward.linear_chain import chaining_layers_of
from tests.model.forward.test_layer_kernels import doubled
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

WIDTH, TOKENS = 64, 300


class Part(nn.Module):
    def __init__(self, formula, is_chained=False):
        super().__init__()
        self.a, self.b, self.c, self.last = (nn.Linear(WIDTH, WIDTH, bias) for bias in (True, False, False, True))
        self.formula, self.is_chained = formula, is_chained

    def forward(self, states):
        with chaining_layers_of(self) if self.is_chained else contextlib.nullcontext():
            return self.last(self.formula(self, states))


def usual(part, states):
    return part.a(states) * part.b(states) + part.c(states)


FORMULAS = {
    "usual": usual,
    "an unused output": lambda part, x: (part.a(x), part.b(x))[0] * part.c(x),
    "the input used again": lambda part, x: part.a(x) * x + part.b(x) * x,
    "no gradient between": lambda part, x: part.a(x) * torch.no_grad()(part.b)(x) + part.c(x),
    "an edited output": lambda part, x: part.a(x).clamp_(-0.3, 0.3) + part.b(input=x),
    "a strided input": lambda part, x: usual(part, x.transpose(0, 1)).transpose(0, 1),
    "a constant input": lambda part, x: usual(part, x.detach()),
}
CHANGES = {
    "none": lambda part: None,
    "a hook": lambda part: doubled(part.b),
    "another input": lambda part: part.b.register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0]),
    "a backward hook": lambda part: part.b.register_full_backward_hook(lambda layer, own, _: (2 * own[0],)),
    "another forward": lambda part: setattr(part.b, "forward", torch.sin),
    "compiled": lambda part: part.b.compile(backend="aot_eager"),
    "a frozen weight": lambda part: part.b.requires_grad_(False),
    "a frozen bias": lambda part: part.a.bias.requires_grad_(False),
}


def _twins(formula):
    torch.manual_seed(0)
    ours = copy.deepcopy(own := Part(formula))
    ours.is_chained = True
    return ours, own, torch.randn(2, TOKENS // 2, WIDTH)


def _results(part, states):
    leaves = [states.clone().requires_grad_(), *(weight for weight in part.parameters() if weight.requires_grad)]
    with torch.autocast(states.device.type, states.dtype, enabled=states.itemsize == 2):
        output = part(leaves[0])
    return dict(enumerate([output, *torch.autograd.grad(output.square().sum(), leaves, materialize_grads=True)]))


@pytest.mark.parametrize(
    ("formula", "change"), [*((name, "none") for name in FORMULAS), *(("usual", name) for name in list(CHANGES)[1:])]
)
def test_the_gradients_are_torchs(formula, change):
    *parts, states = _twins(FORMULAS[formula])
    for part in parts:
        CHANGES[change](part)
    actual, expected = (_results(part, states) for part in parts)

    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_backward_has_no_sum_of_its_own_and_the_layers_are_left_as_they_were():
    *parts, states = _twins(usual)
    sums = []
    for part in parts:
        output = part(states.requires_grad_())
        with torch.profiler.profile() as profile:
            torch.autograd.grad(output, states, states)
        sums.append(sum(event.name in ("aten::add", "aten::add_") for event in profile.events()))

    assert sums == [0, 2]
    assert not any("forward" in vars(layer) for layer in parts[0].children())


def test_a_recomputed_part_leaves_out_its_last_product():
    ours, _, states = _twins(usual)
    output = checkpoint(ours, states.requires_grad_(), use_reentrant=False)
    with FlopCounterMode(display=False) as counter:
        counter.flop_registry[torch.ops.aten.addmm_] = counter.flop_registry[torch.ops.aten.addmm]
        output.sum().backward()

    assert counter.get_total_flops() == (3 + 2 * 4) * 2 * TOKENS * WIDTH**2


def test_a_pruned_layer_may_be_recomputed_after_an_evaluation():
    *parts, states = _twins(usual)
    for part in parts:
        prune.l1_unstructured(part.b, "weight", 0.5)
        torch.no_grad()(part)(states)
        checkpoint(part, states.requires_grad_(), use_reentrant=False).sum().backward()

    torch.testing.assert_close(*(part.b.weight_orig.grad for part in parts), rtol=1e-4, atol=1e-4)


def _in_16_bits(device):
    """The largest distance from fp64, and whether a weight's gradient has more than 16 bits."""
    ours, own, states = _twins(usual)
    states = states.to(device, torch.bfloat16)
    actual, expected = _results(ours.to(device), states), _results(own.to(device, torch.float64), states.double())
    distance = max(relative_distance({0: actual[key].double()}, {0: expected[key]}) for key in expected)
    return distance, not torch.equal(actual[2], actual[2].bfloat16().float())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_they_are_right_to_rounding_in_bf16_and_a_gpu_keeps_a_weights_gradient_whole(device):
    [(distance, is_whole)] = run_ranks(1, _in_16_bits, device, gpu=device == "cuda")

    assert distance < 1e-2
    assert is_whole == (device == "cuda")
