"""peft's LoRA layer with less traffic. Its products are so thin that only the bytes they move take time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import nn

from llmft.kernels.adapted_mlp import HIGHEST_RANK, adapted_mlp
from llmft.kernels.adapted_products import adapted_products
from llmft.kernels.float8_frozen import shared_scale
from llmft.kernels.frozen_products import Frozen
from llmft.kernels.normed import as_normed
from llmft.model.lora.adapter import NAME
from llmft.model.lora.nf4 import NF4Linear
from llmft.runtime import compat


def fuse_adapters(block: nn.Module) -> None:
    for layer in block.modules():
        if _can_be_fused(layer):
            layer.__class__ = FusedLoraLinear


def unfuse_adapters(block: nn.Module) -> None:
    for layer in block.modules():
        if type(layer) is FusedLoraLinear:
            layer.__class__ = lora.Linear  # type: ignore[assignment]


@contextlib.contextmanager
def finding_siblings(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Watches one forward pass for layers that read the same tensor in a row, such as those of query, key and value."""
    groups: list[list[Any]] = []
    latest: tuple[Any, int] = None, 0

    def watch(layer: nn.Module, args: tuple[Any, ...]) -> None:
        nonlocal latest
        edits = compat.count_edits(args[:1])
        if not (args and args[0] is latest[0] and edits == latest[1]):
            groups.append([])
        groups[-1].append(layer)
        latest = next(iter(args), None), edits

    def forget(block: nn.Module, args: Any) -> None:
        """FSDP has gathered one block's weights at a time."""
        nonlocal latest
        latest = None, 0

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(forget))
        for layer in (layer for block in blocks for layer in block.modules()):
            if joins_products(layer):
                stack.enter_context(layer.register_forward_pre_hook(watch))
        yield
    called = [layer for group in groups for layer in group]
    for group in groups:
        if len(group) > 1 and all(called.count(layer) == 1 for layer in group):
            siblings = _Siblings(group)
            for place, layer in enumerate(group):
                layer.siblings, layer.place = siblings, place


def joins_products(layer: nn.Module) -> bool:
    """Once it is fused."""
    return (type(layer) is FusedLoraLinear or _can_be_fused(layer)) and _has_plain_products(layer)


def joint_rank(layers: Sequence[Any]) -> int | None:
    """That of a gated MLP's three layers, if they can run as one once they are fused."""
    if not all(joins_products(layer) and layer.base_layer.bias is None for layer in layers):
        return None
    rank = layers[0].lora_A[NAME].out_features
    return rank if rank <= HIGHEST_RANK and all(layer.lora_A[NAME].out_features == rank for layer in layers) else None


def is_joined_mlp(layers: Sequence[Any]) -> bool:
    are_fused = (type(layer) is FusedLoraLinear and not compat.must_be_called(layer) for layer in layers)
    return all(are_fused) and all(_is_active(layer) for layer in layers) and bool(joint_rank(layers))


def joined_mlp(layers: Sequence[Any], x: torch.Tensor, is_gelu: bool) -> torch.Tensor:
    output = adapted_mlp(x.reshape(-1, x.shape[-1]), *_parts(layers), is_gelu, as_normed(x))
    return output.view(*x.shape[:-1], output.shape[1])


class FusedLoraLinear(lora.Linear):
    """It scales a weight and not the output, and where it can, adds the two products within the larger one."""

    siblings: "_Siblings | None" = None
    place = 0
    kept_scale: tuple[Any, Any] = None, None
    """The state of the weights that share it in fp8, and the scale."""

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args or kwargs or not _is_active(self):
            return super().forward(x, *args, **kwargs)
        base: Any = self.base_layer
        if not _has_plain_products(self):
            down, up = _factors(self)
            return base(x) + nn.functional.linear(nn.functional.linear(self.lora_dropout[NAME](x), down), up)
        output = _products([self], x)[0] if self.siblings is None else self.siblings.product(self.place, x)
        output = output.view(*x.shape[:-1], output.shape[1])
        return output if base.bias is None else output + base.bias.to(output.dtype)


class _Siblings:
    """The first layer works out the products of all, in one pass over the input, and leaves the others theirs."""

    def __init__(self, layers: Sequence[Any]):
        self.layers = layers
        self.waiting: tuple[torch.Tensor, Sequence[torch.Tensor]] | None = None

    def product(self, place: int, x: torch.Tensor) -> torch.Tensor:
        if place == 0:
            self.waiting = x, _products(self.layers, x)
        waiting = self.waiting
        if place == len(self.layers) - 1:
            self.waiting = None
        return waiting[1][place] if waiting is not None and waiting[0] is x else _products([self.layers[place]], x)[0]


def _can_be_fused(layer: Any) -> bool:
    return type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B[NAME].bias is None


def _is_active(layer: Any) -> bool:
    if layer.disable_adapters or layer.merged or layer.active_adapters != [NAME]:
        return False
    return not any(compat.must_be_called(part) for part in (layer.base_layer, layer.lora_A[NAME], layer.lora_B[NAME]))


def _has_plain_products(layer: Any) -> bool:
    base = layer.base_layer
    is_linear = type(base) is nn.Linear or _is_float8(base)
    is_frozen = type(base) is NF4Linear or (is_linear and not base.weight.requires_grad)
    return is_frozen and type(layer.lora_dropout[NAME]) is nn.Identity


def _is_float8(base: nn.Module) -> bool:
    """Its class is not imported, as that needs torchao."""
    return getattr(base, "trains_in_float8", False)


def _factors(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return layer.lora_A[NAME].weight, layer.lora_B[NAME].weight * layer.scaling[NAME]


def _products(layers: Sequence[Any], x: torch.Tensor) -> Sequence[torch.Tensor]:
    return adapted_products(x.reshape(-1, x.shape[-1]), *_parts(layers), as_normed(x))


def _parts(layers: Sequence[Any]) -> tuple[Sequence[Frozen], list[tuple[torch.Tensor, torch.Tensor]]]:
    bases = [layer.base_layer for layer in layers]
    # As in the layer itself, evaluation and generation stay in 16 bits.
    in_float8 = [base.weight for base in bases if _is_float8(base) and torch.is_grad_enabled()]
    scale = _scale(layers[0], in_float8) if in_float8 else None
    frozen = [
        (base.codes, base.scales) if type(base) is NF4Linear else (base.weight, scale if _is_float8(base) else None)
        for base in bases
    ]
    return frozen, [_factors(layer) for layer in layers]


def _scale(first: Any, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return shared_scale(weights)
    if first.kept_scale[0] != (state := (compat.count_edits(weights), list(map(id, weights)))):
        first.kept_scale = state, shared_scale(weights)
    return first.kept_scale[1]
