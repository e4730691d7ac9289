"""Tells RMS norms, rotary embeddings and gated MLPs by what they compute from made-up values, on the host in fp32."""

import contextlib
import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import nn

from llmft.model.checks.last_mlp import largest_part
from llmft.model.checks.probe import difference
from llmft.model.forward.layer_kernels import ROTARY_FUNCTION, GatedMlp, Layers, Norm, Rotary
from llmft.model.lora.fused_layer import joins_products, joint_rank
from llmft.model.lora.nf4 import NF4Linear

_SAME = 1e-6
_OFFSETS = (0, 1)
_LIBRARIES = ("transformers.", "torch.nn.")
_PRODUCTS = nn.Linear | NF4Linear | lora.Linear


def layers_for_kernels(model: nn.Module) -> Layers:
    layers = (layer for layer in model.modules() if is_a_librarys(layer.forward) and "forward" not in vars(layer))
    return find_layers(layers, [as_norm, _as_rotary, _as_gated_mlp])


def is_a_librarys(forward: Callable[..., Any]) -> bool:
    """Other code stays as it is. It may do more than a trial shows, such as keep a value."""
    return getattr(forward, "__module__", "").startswith(_LIBRARIES)


def find_layers(layers: Iterable[nn.Module], finders: Sequence[Callable[[Any], Any]]) -> dict[nn.Module, Any]:
    found: dict[nn.Module, Any] = {}
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        for layer, finder in itertools.product(layers, finders):
            # A layer of another make may raise anything.
            with contextlib.suppress(Exception):
                found |= {layer: kind} if (kind := finder(layer)) else {}
    return found


def cover(layers: Layers, blocks: Sequence[nn.Module]) -> bool:
    """Whether the blocks have little else to them than these layers, attention and plain products."""
    return bool(blocks) and all(_covers(layers, block) for block in blocks)


def _covers(layers: Layers, block: nn.Module) -> bool:
    if not isinstance(kind := layers.get(mlp := largest_part(block)), GatedMlp):
        return False
    products = [getattr(mlp, name) for name in kind.names]
    if any(isinstance(part, lora.LoraLayer) for part in products) and not joint_rank(products):
        return False
    has_rotary = any(isinstance(layers.get(part), Rotary) for part in block.modules())
    return has_rotary and all(part in layers or _is_plain(part) for part in block.modules())


def _is_plain(part: nn.Module) -> bool:
    if isinstance(part, lora.LoraLayer):
        return joins_products(part)
    return isinstance(part, _PRODUCTS) or not list(part.parameters(recurse=False))


def plain_norm(states: torch.Tensor, weight: torch.Tensor, eps: float, offset: int) -> torch.Tensor:
    return states * torch.rsqrt(states.square().mean(-1, keepdim=True) + eps) * (weight + offset)


def plain_rotary(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = states.chunk(2, -1)
    return states * cos.unsqueeze(1) + torch.cat([-second, first], -1) * sin.unsqueeze(1)


def plain_gated(gate: torch.Tensor, up: torch.Tensor, is_gelu: bool) -> torch.Tensor:
    return up * (nn.functional.gelu(gate, approximate="tanh") if is_gelu else nn.functional.silu(gate))


def as_norm(layer: Any) -> Norm | None:
    eps = getattr(layer, "eps", getattr(layer, "variance_epsilon", None))
    if not isinstance(eps, float) or {name: weight.ndim for name, weight in layer.named_parameters()} != {"weight": 1}:
        return None
    weight, rows = _on_the_host([len(layer.weight)], [1, 3, len(layer.weight)])
    # The last row is so small that the epsilon counts.
    rows[0, -1] *= eps**0.5
    own = torch.func.functional_call(layer, {"weight": weight}, rows)
    offsets = (offset for offset in _OFFSETS if difference(plain_norm(rows, weight, eps, offset), own) <= _SAME)
    return next((Norm(eps, offset) for offset in offsets), None)


def _as_rotary(layer: Any) -> Rotary | None:
    code = type(layer).forward.__module__
    is_attention = hasattr(layer, "head_dim") and hasattr(layer, "is_causal")
    return Rotary(code) if is_attention and _turns_halves(getattr(sys.modules[code], ROTARY_FUNCTION)) else None


@functools.cache
def _turns_halves(function: Callable[..., Any]) -> bool:
    *states, cos, sin = _on_the_host([2, 4, 3, 8], [2, 2, 3, 8], [2, 3, 8], [2, 3, 8])
    pairs = zip(function(*states, cos, sin), states, strict=True)
    return all(difference(own, plain_rotary(part, cos, sin)) <= _SAME for own, part in pairs)


def _as_gated_mlp(layer: nn.Module) -> GatedMlp | None:
    """A copy runs as in training, with made-up results in place of its three products."""
    children = dict(layer.named_children())
    names = [name for name, part in children.items() if isinstance(part, _PRODUCTS)]
    others = {name: part for name, part in children.items() if name not in names}
    if len(names) != 3 or sum(map(_weight_count, map(children.get, names))) != _weight_count(layer):
        return None
    rows, *results = _on_the_host([1, 3, 5], *[[1, 3, 400]] * 3)
    # So wide that a clamp or a sparse activation shows, and so narrow that another form of GELU does.
    given = {name: result * torch.tensor([[0.1], [1], [1000]]) for name, result in zip(names, results, strict=True)}
    heard: list[tuple[str, torch.Tensor]] = []

    def product(name: str, states: torch.Tensor) -> torch.Tensor:
        heard.append((name, states))
        return given[name].clone()

    double = copy.copy(layer)
    vars(double).update({name: copy.deepcopy(part).train() for name, part in others.items()}, training=True)
    vars(double).update({name: functools.partial(product, name) for name in names})
    output = type(layer).forward(double, rows.clone())
    (gate, gate_input), (up, up_input), (last, gated) = heard
    if not (torch.equal(gate_input, rows) and torch.equal(up_input, rows) and torch.equal(output, given[last])):
        return None
    for is_gelu in (False, True):
        if max(map(difference, gated[0], plain_gated(given[gate], given[up], is_gelu)[0])) <= _SAME:
            return GatedMlp((gate, up, last), is_gelu, tuple((name, type(part)) for name, part in others.items()))
    return None


def _weight_count(layer: Any) -> int:
    return len(list(layer.parameters()))


def made_up(device: torch.device, dtype: torch.dtype, *shapes: list[int], seed: int = 0) -> list[torch.Tensor]:
    random = torch.Generator(device).manual_seed(seed)
    return [torch.randn(shape, generator=random, device=device).to(dtype) for shape in shapes]


_on_the_host = functools.partial(made_up, torch.device("cpu"), torch.float32)
