"""Records what each layer asks of its attention function.

A wrong window or a lost soft cap moves the logits less than bf16 rounds them. Masks and arguments compare exactly.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from llmft.batches.microbatch import Layout
from llmft.hardware.precision import in_compute_dtype
from llmft.kernels.plain_attention import visible_keys
from llmft.model.checks.kernels import AttentionShape
from llmft.model.checks.probe import Probe
from llmft.model.forward.packed_attention import flash_obstacle, packed_attention, prefers_tiles

_AUDITED_ATTENTION = "llmft_audit"
_UNDERSTOOD = {
    *inspect.signature(packed_attention).parameters,
    "position_ids",
    "cache_position",
    "is_causal",
    "return_dict",
}


@dataclass
class AttentionAudit:
    layers: int = 0
    has_softcap: bool = False
    obstacles: list[str] = field(default_factory=list)
    """Why `packed_attention` would not do what the model asks."""
    flash_obstacle: str | None = None
    untiled_obstacle: str | None = None
    """The same, among the layers that our own kernels would not take."""
    tiled_shapes: dict[AttentionShape, None] = field(default_factory=dict)
    """Of those that they would."""
    shapes: dict[AttentionShape, None] = field(default_factory=dict)
    reaches: set[int | None] = field(default_factory=set)
    """The windows and chunks that `packed_attention` is told of."""

    def run(self, probe: Probe, length: int) -> None:
        AttentionInterface.register(_AUDITED_ATTENTION, self._record)
        # With this the model builds the masks of its own eager attention.
        AttentionMaskInterface.register(_AUDITED_ATTENTION, eager_mask)
        probe.on(packed_attention=_AUDITED_ATTENTION).logits([probe.example(length)], Layout.PACKED)

    def _record(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        **arguments: Any,
    ) -> tuple[torch.Tensor, None]:
        self.layers += 1
        self.reaches |= {arguments.get("sliding_window"), getattr(module, "attention_chunk", None)}
        self.has_softcap |= arguments.get("softcap") is not None
        self._note_kernel(in_compute_dtype(query), key, value, arguments)
        unknown = [
            name
            for name, given in arguments.items()
            if name not in _UNDERSTOOD and given is not None and given is not False
        ]
        if unknown:
            self.obstacles.append(f"its attention needs {unknown[0]}")
        elif "example_lengths" not in arguments:
            self.obstacles.append("it does not pass the examples' boundaries on to its attention")
        elif not _is_plain_mask(attention_mask, _visible(module, query, arguments.get("sliding_window"))):
            self.obstacles.append("its attention mask is not causal, a sliding window or in chunks")
        batch, heads, length, _ = query.shape
        return value.new_zeros(batch, length, heads, value.shape[-1]), None

    def _note_kernel(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, given: dict[str, Any]) -> None:
        window, softcap, sinks = map(given.get, ("sliding_window", "softcap", "s_aux"))
        obstacle = flash_obstacle(query, value, softcap, sinks)
        self.flash_obstacle = self.flash_obstacle or obstacle
        traits = (trait is not None for trait in (window, softcap, sinks))
        self.shapes[shape := AttentionShape(query.shape[1], key.shape[1], query.shape[3], *traits)] = None
        if prefers_tiles(query, value, obstacle):
            self.tiled_shapes[shape] = None
        else:
            self.untiled_obstacle = self.untiled_obstacle or obstacle


def _visible(layer: nn.Module, query: torch.Tensor, window: int | None) -> torch.Tensor:
    length = query.shape[2]
    chunks = torch.arange(length, device=query.device) // (getattr(layer, "attention_chunk", None) or length)
    return visible_keys(length, window, query.device) & (chunks[:, None] == chunks)


def _is_plain_mask(mask: Any, visible: torch.Tensor) -> bool:
    """Whether an additive mask hides all but the `visible` keys, and adds no bias to those."""
    if not torch.is_tensor(mask) or mask.shape[-2:] != visible.shape:
        return False
    return bool(torch.where(visible, mask == 0, mask < -1e4).all())
