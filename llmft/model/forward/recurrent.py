"""Layers that carry a state along the sequence: gated delta rules, Mamba, short convolutions.

transformers' own would carry it from one packed example into the next.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from llmft.model.forward.packing import PACKING_KEYS
from llmft.model.forward.recurrent_kernels import stand_in
from llmft.runtime import compat


def recurrent_layers(model: nn.Module) -> list[Any]:
    """Each of them begins with a convolution of every channel by itself."""
    return [
        layer
        for layer in model.modules()
        if any(isinstance(part, nn.Conv1d) and part.groups == part.in_channels > 1 for part in layer.children())
    ]


def keep_examples_apart(model: nn.Module) -> None:
    for layer in recurrent_layers(model):
        if not isinstance(layer, _KeepsExamplesApart):
            layer.__class__ = _subclass_of(layer.__class__)


@functools.cache
def _subclass_of(own: type) -> Any:
    if compat.HAS_RECURRENT_FUNCTIONS and own.__module__.startswith("transformers."):
        stand_in(sys.modules[own.__module__])
    return type(own.__name__, (_KeepsExamplesApart, own), {"__module__": own.__module__})


class _KeepsExamplesApart(nn.Module):
    def forward(self, hidden_states: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if "scan" in options:
            return super().forward(hidden_states, *arguments, **options)
        return _by_own_code(super().forward, hidden_states, arguments, options)


# transformers' code loops over chunks in Python, which would take minutes to trace.
@torch.compiler.disable
def _by_own_code(forward: Callable[..., Any], states: torch.Tensor, arguments: tuple, options: dict[str, Any]) -> Any:
    """Examples of about the same length run as one padded batch. No token sees the padding, which comes after it."""
    if "example_lengths" not in options:
        return forward(states, *arguments, **options)
    lengths, context = options["example_lengths"].tolist(), options.get("context")
    # This code cannot be split by heads, so each rank of a context runs it on the whole row.
    states = states if context is None else context.whole(states)
    options = {name: value for name, value in options.items() if name not in PACKING_KEYS}
    examples = states.squeeze(0).split(lengths)
    outputs: dict[int, torch.Tensor] = {}
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
    for _, alike in itertools.groupby(by_length, lambda number: lengths[number].bit_length()):
        numbers = list(alike)
        rows = nn.utils.rnn.pad_sequence([examples[number] for number in numbers], batch_first=True)
        output = forward(rows, *arguments, **options)
        output, *rest = output if (is_tuple := isinstance(output, tuple)) else [output]
        outputs |= {number: row[: lengths[number]] for number, row in zip(numbers, output, strict=True)}
    joined = torch.cat([outputs[number] for number in sorted(outputs)]).unsqueeze(0)
    joined = joined if context is None else context.own(joined)
    return (joined, *rest) if is_tuple else joined
