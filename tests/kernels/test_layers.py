"""The kernels for norms, rotary embeddings and gated MLPs, against transformers' and torch's own code in fp64."""

import functools
import itertools

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.interpreter import interpreted
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance

ACTIVATIONS = {False: functional.silu, True: functools.partial(functional.gelu, approximate="tanh")}


def _errors_of(ours, exact, inputs, frozen=()):
    """Of the output, and of the gradient by each input that is not `frozen`."""
    inputs = [part.requires_grad_(at not in frozen) for at, part in enumerate(inputs)]
    outputs = ours(*inputs).double(), exact(*(part.double() for part in inputs))
    direction = torch.randn_like(outputs[1]).to(inputs[0].dtype).double()
    leaves = [part for part in inputs if part.requires_grad]
    actual, expected = ([output, *torch.autograd.grad(output, leaves, direction)] for output in outputs)
    return [relative_distance({0: a.double()}, {0: b.double()}) for a, b in zip(actual, expected, strict=True)]


def _norms(random):
    from llmft.kernels import rms_norm_triton

    rms_norm_triton._MOST_PROGRAMS = 3
    for shape, offset, frozen in [((2, 9, 4100), 0, ()), ((1, 70, 3, 96), 1, ()), ((1, 24), 0, (1,))]:
        yield from _errors_of(
            functools.partial(rms_norm_triton.rms_norm, eps=0.3, offset=offset),
            lambda states, weight, offset=offset: functional.rms_norm(states, weight.shape, weight + offset, 0.3),
            [random(*shape), random(shape[-1])],
            frozen,
        )


def _sums_and_norms(random):
    from llmft.kernels.rms_norm_triton import summed_and_normed

    def ours(stream, added, weight):
        stream, first = summed_and_normed(stream, None, weight, 0.3, 0)
        return torch.stack(summed_and_normed(stream, added * first, weight, 0.3, 1))

    def exact(stream, added, weight):
        stream = stream + added * functional.rms_norm(stream, weight.shape, weight, 0.3)
        return torch.stack([stream, functional.rms_norm(stream, weight.shape, weight + 1, 0.3)])

    for shape, frozen, widen in [((2, 9, 4100), (), False), ((1, 70, 96), (1, 2), False), ((3, 24), (0,), True)]:
        stream = random(*shape).float() if widen else random(*shape)
        yield from _errors_of(ours, exact, [stream, random(*shape), random(shape[-1])], frozen)


def _rotary(random):
    from llmft.kernels.rotary_triton import rotary

    for size, rows_of_angles, has_heads_first in [(64, 1, False), (24, 2, False), (128, 2, True)]:
        states = random(2, 3, 37, size) if has_heads_first else random(2, 37, 3, size).transpose(1, 2)
        inputs = states, random(rows_of_angles, 37, size), random(rows_of_angles, 37, size)
        yield from _errors_of(rotary, lambda own, *angles: apply_rotary_pos_emb(own, own, *angles)[0], inputs, (1, 2))


def _gates(random):
    from llmft.kernels.gating_triton import gated

    for is_gelu, activation in ACTIVATIONS.items():
        inputs = 3 * random(2, 11, 700), random(2, 11, 700)
        yield from _errors_of(functools.partial(gated, is_gelu=is_gelu), lambda a, b, f=activation: f(a) * b, inputs)


def _adapted_mlps(random):
    from llmft.kernels.adapted_mlp import adapted_mlp

    def ours(is_gelu, rows, *parts):
        factors = list(zip(parts[1::3], parts[2::3], strict=True))
        return adapted_mlp(rows, [(weight, None) for weight in parts[::3]], factors, is_gelu)

    def exact(is_gelu, rows, *parts):
        gate, up, last = (parts[at] + parts[at + 2] @ parts[at + 1] for at in (0, 3, 6))
        return (ACTIVATIONS[is_gelu](rows @ gate.T) * (rows @ up.T)) @ last.T

    for tokens, width, rank, is_gelu in [(1100, 136, 16, False), (70, 2100, 3, True), (1, 64, 24, False)]:
        sides = (width, 40), (width, 40), (40, width)
        shapes = itertools.chain(*(((rows, columns), (rank, columns), (rows, rank)) for rows, columns in sides))
        inputs = [random(tokens, 40), *(random(*shape) / shape[1] ** 0.5 for shape in shapes)]
        yield from _errors_of(functools.partial(ours, is_gelu), functools.partial(exact, is_gelu), inputs, (1, 4, 7))


def _errors(kind, device, dtype):
    torch.manual_seed(0)
    return list(kind(lambda *shape: torch.randn(shape).to(device, dtype)))


KINDS = pytest.mark.parametrize("kind", [_norms, _sums_and_norms, _rotary, _gates, _adapted_mlps])


@pytest.mark.slow
@KINDS
def test_they_are_exact_in_the_interpreter(kind, monkeypatch):
    assert max(interpreted(monkeypatch, _errors, kind, "cpu", torch.float32)) < 2e-6


@pytest.mark.gpu
@KINDS
def test_they_are_right_to_rounding_on_a_gpu(kind):
    [errors] = run_ranks(1, _errors, kind, "cuda", torch.bfloat16, gpu=True)

    assert max(errors) < 1e-2, errors
