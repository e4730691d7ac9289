"""Runs RMS norms, rotary embeddings and gated MLPs on our kernels, which are built far sooner than a compiled block.

A layer becomes a subclass of its own class. That gives way to the compiler, which joins these with their neighbours.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from llmft.model.forward.linear_chain import chaining_layers_of
from llmft.model.lora.fused_layer import is_joined_mlp, joined_mlp
from llmft.runtime import compat

ROTARY_FUNCTION = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Norm:
    eps: float
    offset: int
    """It is added to the weight."""


@dataclass(frozen=True)
class Rotary:
    """Of an attention layer."""

    code: str
    """The module that has its `ROTARY_FUNCTION`."""


@dataclass(frozen=True)
class GatedMlp:
    names: tuple[str, ...]
    """Of the gate, the layer that it multiplies, and the last."""
    is_gelu: bool
    others: tuple[tuple[str, type], ...] = ()
    """Its other parts, such as the activation, which the kernel stands in for."""


Layers = Mapping[nn.Module, Norm | Rotary | GatedMlp]


def put_on_kernels(layers: Layers) -> None:
    for layer, kind in layers.items():
        own: type = type(layer)
        layer.__class__ = _subclass_of(own, kind)


@contextlib.contextmanager
def on_kernels(layers: Layers) -> Iterator[None]:
    own = {layer: type(layer) for layer in layers}
    put_on_kernels(layers)
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = own[layer]


class _Norm(nn.Module):
    layer_kind: Norm
    weight: torch.Tensor

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if options or not self.takes(inputs):
            return super().forward(*inputs, **options)
        from llmft.kernels.rms_norm_triton import rms_norm

        return rms_norm(inputs[0], self.weight, self.layer_kind.eps, self.layer_kind.offset)

    def takes(self, inputs: Any) -> bool:
        return not torch.compiler.is_compiling() and _suit(inputs) and inputs[0].shape[-1:] == self.weight.shape


def norm_settings(layer: nn.Module, inputs: Any) -> Any:
    """Its weight, epsilon and offset, if a call with `inputs` would do no more than run our kernel with those."""
    if not isinstance(layer, _Norm) or compat.must_be_called(layer) or not layer.takes(inputs):
        return None
    return layer.weight, layer.layer_kind.eps, layer.layer_kind.offset


class _Rotary(nn.Module):
    layer_kind: Rotary

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*inputs, **options)
        # For this call alone, since other models in the process share the module.
        own = getattr(code := sys.modules[self.layer_kind.code], ROTARY_FUNCTION)
        setattr(code, ROTARY_FUNCTION, functools.partial(_rotated, own))
        try:
            with chaining_layers_of(self):
                return super().forward(*inputs, **options)
        finally:
            setattr(code, ROTARY_FUNCTION, own)


def _rotated(own: Any, *inputs: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling() or options or len(inputs) != 4:
        return own(*inputs, **options)
    query, key, cos, sin = inputs
    is_usual = all(states.ndim == 4 and states.shape[2:] == cos.shape[1:] == sin.shape[1:] for states in (query, key))
    if not is_usual or not _suit([query]) or cos.requires_grad or sin.requires_grad:
        return own(*inputs)
    from llmft.kernels.rotary_triton import rotary

    return rotary(query, cos, sin), rotary(key, cos, sin)


class _GatedMlp(nn.Module):
    layer_kind: GatedMlp

    def forward(self, *inputs: Any, **options: Any) -> Any:
        others: Any = [(getattr(self, name), own) for name, own in self.layer_kind.others]
        is_changed = any(type(part) is not own or compat.must_be_called(part) for part, own in others)
        if options or is_changed or not _suit(inputs):
            return super().forward(*inputs, **options)
        gate, up, last = layers = [getattr(self, name) for name in self.layer_kind.names]
        if is_joined_mlp(layers):
            return joined_mlp(layers, inputs[0], self.layer_kind.is_gelu)
        if torch.compiler.is_compiling():
            return super().forward(*inputs)
        from llmft.kernels.gating_triton import gated

        with chaining_layers_of(self):
            return last(gated(gate(*inputs), up(*inputs), self.layer_kind.is_gelu))


def _suit(inputs: Any) -> bool:
    """Whether they are one tensor that a kernel can take."""
    return len(inputs) == 1 and inputs[0].is_cuda and inputs[0].numel() > 0


@functools.cache
def _subclass_of(own: type, kind: Norm | Rotary | GatedMlp) -> Any:
    ours = {Norm: _Norm, Rotary: _Rotary, GatedMlp: _GatedMlp}[type(kind)]
    return type(own.__name__, (ours, own), {"__module__": own.__module__, "layer_kind": kind})
