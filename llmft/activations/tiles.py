"""Runs a block's MLP and norms on a part of the sequence at a time, and computes each part again in backward."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from llmft.runtime.stand_ins import standing_in

# With more, attention would still decide the peak, and a weight's gradient would be a longer sum in 16 bits.
TILES = 8


@contextlib.contextmanager
def in_tiles(parts: Iterable[nn.Module]) -> Iterator[None]:
    """Each must turn every position's state into another, whatever the other positions hold."""
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(standing_in(part, functools.partial(tiled, part)))
        yield


def tiled(part: nn.Module, states: torch.Tensor) -> Any:
    """A router's scores, which some MLPs return too, are left out."""
    tiles = states.chunk(TILES, -2)
    outputs = [checkpoint(_on_a_copy, part, tile, use_reentrant=False) for tile in tiles]
    joined = torch.cat([states_of(output).view_as(tile) for output, tile in zip(outputs, tiles, strict=True)], -2)
    # Llama 4's experts give all rows as one.
    joined = joined.flatten(0, -states_of(outputs[0]).ndim)
    return joined if torch.is_tensor(outputs[0]) else (joined, *(None for _ in outputs[0][1:]))


def states_of(output: Any) -> Any:
    return output if torch.is_tensor(output) else output[0]


def _on_a_copy(part: nn.Module, tile: torch.Tensor) -> Any:
    """Experts flatten their input by a view, and some add noise to it in place."""
    return type(part).forward(part, tile.clone(memory_format=torch.contiguous_format))
