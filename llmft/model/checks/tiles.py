"""Finds the parts of each block that can run on a tile of the sequence at a time."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn

from llmft.activations.tiles import in_tiles, states_of, tiled
from llmft.model.checks.last_mlp import largest_part
from llmft.model.checks.probe import Probe, difference, require


def check_tiles(probe: Probe, blocks: Sequence[nn.Module], length: int) -> set[nn.Module]:
    require(not probe.model.balances_experts, "its balancing loss needs all tokens at once")
    example, verdicts = probe.example(length), dict[nn.Module, bool]()

    def compare(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        is_right = False
        # A part that mixes positions or changes the width may raise anything.
        with contextlib.suppress(Exception):
            if not kwargs and len(args) == 1 and args[0].shape[-2] == length:
                is_right = difference(states_of(tiled(part, args[0])), states_of(output)) <= probe.rounding / 5
        verdicts[part] = verdicts.get(part, True) and is_right

    with contextlib.ExitStack() as hooks:
        for part in (part for block in blocks for part in block.children() if list(part.parameters())):
            hooks.enter_context(part.register_forward_hook(compare, with_kwargs=True))
        expected = probe.steady.logits([example])
    with in_tiles(parts := {part for part in verdicts if verdicts[part]}):
        require(probe.agree(probe.steady.logits([example]), expected), "its logits differ from its own")
    return parts


def may_have_tiles(blocks: Sequence[nn.Module]) -> bool:
    """A guess that needs no weights: the bulk of some block takes states and nothing else."""
    return any(len(inspect.signature(largest_part(block).forward).parameters) == 1 for block in blocks)
