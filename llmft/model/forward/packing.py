"""The keyword arguments that carry a packed row's boundaries through a model, to the layers that mix tokens."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from llmft.batches.microbatch import Microbatch
from llmft.kernels.attention import tiles_of
from llmft.kernels.delta_rule import scan_of
from llmft.parallel.context import ContextGroup

PACKING_KEYS = frozenset(
    ["cu_seq_lens_q", "max_length_q", "example_lengths", "example_positions", "tiles", "chunks", "context"]
)


class Sharing(NamedTuple):
    """Where a row that shares prefixes has its sequences' tokens, and which of those are each one's own."""

    places: torch.Tensor
    own_tokens: torch.Tensor
    own_boundaries: torch.Tensor
    own_lengths: torch.Tensor


def packing_arguments(
    batch: Microbatch,
    with_tiles: bool = False,
    chunk: int | None = None,
    with_scan: bool = False,
    context: ContextGroup | None = None,
) -> dict[str, Any]:
    """`chunk` is the size of the parts that some layers cut an example into. Boundaries are those of the whole row."""
    lengths, device = batch["example_lengths"], batch["input_ids"].device
    positions = batch["position_ids"] if context is None else context.own(batch["position_ids"])
    # A block keeps `position_ids` to itself.
    arguments: dict[str, Any] = dict.fromkeys(["position_ids", "example_positions"], positions)
    if context is not None:
        arguments["context"] = context
    arguments |= _segments(lengths, batch["boundaries"], with_tiles, own := batch.get("own_lengths"))
    if with_scan:
        arguments["scan"] = scan_of(lengths, batch["position_ids"], batch["boundaries"])
    if chunk is not None:
        parts = [min(chunk, length - start) for length in lengths for start in range(0, length, chunk)]
        arguments["chunks"] = tuple(_segments(parts, _boundaries(parts, device), with_tiles).values())
    if own:
        arguments["sharing"] = Sharing(
            batch["places"], batch["own_tokens"], _boundaries(own, device), torch.tensor(own)
        )
    return arguments


def _boundaries(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


def _segments(
    lengths: Sequence[int], boundaries: torch.Tensor, with_tiles: bool, own: list[int] | None = None
) -> dict[str, Any]:
    return {
        "cu_seq_lens_q": boundaries,
        "max_length_q": max(lengths),
        # A host tensor: it is read without waiting for the GPU, and the compiler does not specialise on its values.
        "example_lengths": torch.tensor(lengths),
        "tiles": tiles_of(lengths, boundaries.device, own) if with_tiles else None,
    }


def mark_chunked_layers(model: nn.Module) -> int | None:
    """Their chunks' size, if there are any. transformers tells such a layer by its mask alone."""
    size = None
    for layer in model.modules():
        config, number = getattr(layer, "config", None), getattr(layer, "layer_idx", None)
        if dict(enumerate(getattr(config, "layer_types", None) or [])).get(number) == "chunked_attention":  # type: ignore[arg-type]
            size = vars(layer)["attention_chunk"] = getattr(config, "attention_chunk_size", None)
    return size
