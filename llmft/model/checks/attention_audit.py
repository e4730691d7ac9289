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
from llmft.kernels import attention
from llmft.model.checks.probe import Probe
from llmft.model.forward.packed_attention import flash_obstacle, packed_attention, visible_keys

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
    tiled_shapes: set[tuple[int, int, int]] = field(default_factory=set)
    """The heads of the queries and of the keys, and their size, in the layers that our own kernels would take."""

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
        self.has_softcap |= arguments.get("softcap") is not None
        obstacle = flash_obstacle(query, value, arguments.get("softcap"))
        self.flash_obstacle = self.flash_obstacle or obstacle
        if obstacle is None and arguments.get("sliding_window") is None and attention.suits(query):
            self.tiled_shapes.add((query.shape[1], key.shape[1], query.shape[3]))
        unknown = [
            name
            for name, given in arguments.items()
            if name not in _UNDERSTOOD and given is not None and given is not False
        ]
        if unknown:
            self.obstacles.append(f"its attention needs {unknown[0]}")
        elif "example_lengths" not in arguments:
            self.obstacles.append("it does not pass the examples' boundaries on to its attention")
        elif not _is_plain_mask(
            attention_mask, visible_keys(query.shape[2], arguments.get("sliding_window"), query.device)
        ):
            self.obstacles.append("its attention mask is neither causal nor a sliding window")
        batch, heads, length, _ = query.shape
        return value.new_zeros(batch, length, heads, value.shape[-1]), None


def _is_plain_mask(mask: Any, visible: torch.Tensor) -> bool:
    """Whether an additive mask hides all but the `visible` keys, and adds no bias to those."""
    if not torch.is_tensor(mask) or mask.shape[-2:] != visible.shape:
        return False
    return bool(torch.where(visible, mask == 0, mask < -1e4).all())
