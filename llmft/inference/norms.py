"""Runs each RMS norm as one kernel while the model decodes. As transformers writes it, it takes eight."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from llmft.model.checks.probe import difference
from llmft.runtime.stand_ins import standing_in

_SAME = 1e-5
# One of these is what a norm adds to its weight.
_OFFSETS = (0, 1)

Norms = dict[nn.Module, tuple[float, int]]
"""Each one's epsilon and offset."""


def find_norms(model: nn.Module) -> Norms:
    """By what a layer computes with a made-up weight, in fp32."""
    found: Norms = {}
    for layer in model.modules():
        eps = getattr(layer, "eps", getattr(layer, "variance_epsilon", None))
        shapes = {name: weight.ndim for name, weight in layer.named_parameters()}
        if shapes == {"weight": 1} and isinstance(eps, float):
            found.update((layer, (eps, offset)) for offset in _offsets_of(layer, eps))
    return found


@contextlib.contextmanager
def fused(norms: Norms, dtype: torch.dtype) -> Iterator[None]:
    """The weights must be gathered."""
    with contextlib.ExitStack() as stack:
        for layer, (eps, offset) in norms.items():
            weight = (layer.get_parameter("weight").float() + offset).to(dtype)
            stack.enter_context(standing_in(layer, functools.partial(_norm, layer.forward, weight, eps)))
        yield


def _norm(own: Any, weight: torch.Tensor, eps: float, *inputs: Any, **options: Any) -> torch.Tensor:
    if len(inputs) != 1 or options or inputs[0].dtype != weight.dtype:
        return own(*inputs, **options)
    with torch.autocast(weight.device.type, enabled=False):
        return nn.functional.rms_norm(inputs[0], weight.shape, weight, eps)


def _offsets_of(layer: Any, eps: float) -> list[int]:
    random, width = torch.Generator().manual_seed(0), len(layer.weight)
    weight, rows = torch.randn(width, generator=random), torch.randn(1, 3, width, generator=random)
    # The last row is so small that the epsilon counts.
    rows[0, -1] *= eps**0.5
    # A layer of another make may raise anything.
    with contextlib.suppress(Exception), torch.autocast("cpu", enabled=False):
        own = torch.func.functional_call(layer, {"weight": weight}, rows)
        plain = nn.functional.rms_norm(rows, [width], None, eps)
        return [offset for offset in _OFFSETS if difference(plain * (weight + offset), own) <= _SAME]
    return []
