"""Sends every token to the same experts, for the length of a check."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def pinned_routes(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if hasattr(layer, "is_transposed"):
                hooks.enter_context(layer.register_forward_pre_hook(_to_the_first_experts))
        yield


def _to_the_first_experts(layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if len(arguments) != 3:
        return None
    states, chosen, weights = arguments
    first = torch.arange(chosen.shape[-1], device=chosen.device).expand_as(chosen).to(chosen).contiguous()
    return states, first, torch.full_like(weights, 1 / chosen.shape[-1])
