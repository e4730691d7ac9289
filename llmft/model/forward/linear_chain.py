"""Chains trained linear layers that read one tensor, such as the query's, key's and value's, to spare backward sums."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from llmft.hardware.precision import in_compute_dtype
from llmft.kernels.trained_product import trained_product
from llmft.runtime.stand_ins import standing_in


@contextlib.contextmanager
def chaining_layers_of(part: nn.Module) -> Iterator[None]:
    """For one call of `part`. Its layers are still called, so their hooks run."""
    latest: tuple[Any, Any] = None, None

    def forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
        nonlocal latest
        states = in_compute_dtype(input)
        if states is not input or not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return nn.Linear.forward(layer, states)
        output, passed_on = trained_product(latest[1] if latest[0] is input else input, layer.weight, layer.bias)
        latest = input, passed_on
        return output

    with contextlib.ExitStack() as stack:
        for layer in filter(_is_plain_and_trains, part.children()):
            stack.enter_context(standing_in(layer, functools.partial(forward, layer)))
        yield


def _is_plain_and_trains(layer: nn.Module) -> bool:
    # A pruned layer's `weight` is an attribute that its hook is yet to renew.
    is_changed = "forward" in vars(layer) or "weight" in vars(layer)
    return type(layer) is nn.Linear and not is_changed and layer.weight.requires_grad
