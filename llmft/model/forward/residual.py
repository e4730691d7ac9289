"""Runs a block of the usual plan so that its norms' kernels do the residual sums too, which spares their traffic."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn

from llmft.activations.checkpointing import Forward
from llmft.model.forward.layer_kernels import norm_settings


@dataclass(frozen=True)
class Residual:
    """A block that adds attention and then an MLP to its input, each of them after a norm."""

    block: nn.Module
    names: tuple[str, ...]
    """Of the four, in the order of their calls."""
    defaults: dict[str, Any]
    """Of the block's keyword arguments, which are all for its attention."""

    def in_place_of(self, own: Forward) -> Forward:
        # A deep copy of the model would share a closure, and so run this block.
        return functools.partial(self._forward, own)

    def _forward(self, own: Forward, /, *inputs: Any, **options: Any) -> Any:
        first, attention, second, mlp = (getattr(self.block, name) for name in self.names)
        settings = [norm_settings(norm, inputs) for norm in (first, second)]
        # transformers' own checkpointing is a part of `own`.
        if not all(settings) or getattr(self.block, "gradient_checkpointing", False):
            return own(*inputs, **options)
        from llmft.kernels.rms_norm_triton import summed_and_normed

        stream, normed = summed_and_normed(inputs[0], None, *settings[0])
        attended, _ = attention(hidden_states=normed, **self.defaults | options)
        stream, normed = summed_and_normed(stream, attended, *settings[1])
        del attended
        return stream + mlp(normed)
