"""Spares backward a gradient of all layers' size for each layer, where a model deals one tensor out to its layers."""

import functools
from typing import Any

import torch
from torch import nn


def deal_per_layer_inputs_once(model: nn.Module) -> None:
    for part in model.modules():
        if hasattr(part, "project_per_layer_inputs"):
            vars(part)["project_per_layer_inputs"] = functools.partial(_projected, part)


def _projected(part: Any, *arguments: Any, **options: Any) -> torch.Tensor:
    inputs = type(part).project_per_layer_inputs(part, *arguments, **options)
    if not inputs.requires_grad:
        return inputs
    dealt = inputs.as_subclass(_Dealt)
    dealt.layers = inputs.unbind(2)
    return dealt


class _Dealt(torch.Tensor):
    layers: tuple[torch.Tensor, ...]
    # All that is computed from it is a plain tensor.
    __torch_function__ = nn.Parameter.__torch_function__  # type: ignore[assignment]

    def __getitem__(self, key: Any) -> torch.Tensor:
        if type(key) is tuple and len(key) == self.ndim and all(type(part) in (slice, int) for part in key):
            partial = [axis for axis, part in enumerate(key) if part not in (slice(None), slice(0, None))]
            if not partial:
                return self
            if partial == [2] and type(key[2]) is int:
                return self.layers[key[2]]
        return super().__getitem__(key)
