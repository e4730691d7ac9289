"""Runs each RMS norm as one kernel while the model decodes. As transformers writes it, it takes eight."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from llmft.model.checks.layer_kinds import as_norm, find_layers
from llmft.model.forward.layer_kernels import Norm
from llmft.runtime.stand_ins import standing_in

Norms = dict[nn.Module, Norm]


def find_norms(model: nn.Module) -> Norms:
    return find_layers(model.modules(), [as_norm])


@contextlib.contextmanager
def fused(norms: Norms, dtype: torch.dtype) -> Iterator[None]:
    """The weights must be gathered."""
    with contextlib.ExitStack() as stack:
        for layer, norm in norms.items():
            weight = (layer.get_parameter("weight").float() + norm.offset).to(dtype)
            stack.enter_context(standing_in(layer, functools.partial(_norm, layer.forward, weight, norm.eps)))
        yield


def _norm(own: Any, weight: torch.Tensor, eps: float, *inputs: Any, **options: Any) -> torch.Tensor:
    if len(inputs) != 1 or options or inputs[0].dtype != weight.dtype:
        return own(*inputs, **options)
    with torch.autocast(weight.device.type, enabled=False):
        return nn.functional.rms_norm(inputs[0], weight.shape, weight, eps)
