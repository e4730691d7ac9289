"""The weights of a plain model, from those of one that may have an adapter and a quantized base."""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import nn

from llmft.model.loading.deferred import values_of
from llmft.model.lora.adapter import NAME
from llmft.model.lora.dora import DoraLinear
from llmft.model.lora.experts import adapters_of
from llmft.model.lora.nf4 import NF4Linear, NF4Stack
from llmft.model.lora.token_rows import has_trained_rows

_VALUES_AT_ONCE = 2**22


@torch.no_grad()
def merged_weight(model: nn.Module, name: str, whole: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`name` is one of the plain model's. `whole` gathers a sharded tensor."""
    path, _, attribute = name.rpartition(".")
    layer: Any = model.get_submodule(path)
    base: Any = layer.get_base_layer() if isinstance(layer, lora.LoraLayer) else layer
    if attribute != "weight":
        stack = getattr(base, attribute)
        stack = stack.decoded(whole(stack.codes), whole(stack.scales)) if isinstance(stack, NF4Stack) else whole(stack)
        adapter = adapters_of(layer).get(attribute) if layer is not base else None
        return values_of(stack) if adapter is None else _merged_stack(stack, adapter, base.is_transposed, whole)
    # Decoded, not the original: the adapter has learned to make up for the rounding.
    weight = base.decoded(whole(base.codes), whole(base.scales)) if isinstance(base, NF4Linear) else whole(base.weight)
    if has_trained_rows(layer):
        return weight.to(torch.float32, copy=True).index_copy_(0, layer.trained_ids, whole(layer.trained_rows))
    if isinstance(layer, lora.Embedding):
        up, down, is_transposed = whole(layer.lora_embedding_B[NAME]), whole(layer.lora_embedding_A[NAME]), True
    elif isinstance(layer, lora.Linear):
        up, down = whole(layer.lora_B[NAME].weight), whole(layer.lora_A[NAME].weight)  # type: ignore[arg-type]
        is_transposed = layer.fan_in_fan_out
    else:
        return values_of(weight)
    left, right = (down.T, up.T) if is_transposed else (up, down)
    merged = _with_product(weight, left, right.double() * layer.scaling[NAME])
    if isinstance(layer, DoraLinear):
        rows, count = merged.T if is_transposed else merged, max(1, _VALUES_AT_ONCE // merged.shape[1])
        for part, sizes in zip(rows.split(count), whole(layer.magnitude).split(count), strict=True):
            part.copy_(part * (sizes / part.double().norm(dim=1)).unsqueeze(1))
    return merged


def _merged_stack(stack: torch.Tensor, adapter: Any, is_transposed: bool, whole: Any) -> torch.Tensor:
    merged = stack.new_empty(stack.shape, dtype=torch.float32)
    factors = adapter.as_stacks(whole(adapter.lora_A[NAME].weight), whole(adapter.lora_B[NAME].weight))
    for matrix, weight, down, up in zip(merged, stack, *factors, strict=True):
        left, right = (down, up) if is_transposed else (up, down)
        matrix.copy_(_with_product(weight, left.T, right.double() * adapter.scaling[NAME]))
    return merged


def _with_product(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In fp64, so that the order of the sums, which differs by device, reaches no bit of the result."""
    merged = weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    count = max(1, _VALUES_AT_ONCE // weight.shape[1])
    for rows, factor in zip(merged.split(count), left.split(count), strict=True):
        change = factor.double() @ right
        # Adding zero would turn -0 into 0.
        rows.copy_(torch.where(change == 0, rows, (change + rows).float()))
    return merged
