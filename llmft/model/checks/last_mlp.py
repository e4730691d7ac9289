"""Finds the last block's MLP, and checks that a position's logits need it at that position alone."""

from typing import Any

import torch
from torch import nn

from llmft.model.checks.layout import UNMOVED
from llmft.model.checks.probe import Probe, difference, require
from llmft.model.forward.last_mlp import LastMlp


def largest_part(block: nn.Module) -> nn.Module:
    return max(block.children(), key=lambda part: sum(weight.numel() for weight in part.parameters()), default=block)


def check_last_mlp(probe: Probe, last: LastMlp, length: int) -> None:
    mlp = last.mlp
    require(length > 1 and "forward" not in vars(mlp), "it has a forward of its own")
    example, calls = probe.example(length), []

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        shapes = [getattr(value, "shape", ()) for value in (*args, output)]
        calls.append(not kwargs and len(args) == 1 and shapes[0] == shapes[1] and shapes[0][:-1] == (1, length))

    with mlp.register_forward_hook(record, with_kwargs=True):
        [expected] = probe.logits([example])
    require(calls == [True], "it does not turn each position's state into another, once")

    with (
        mlp.register_forward_pre_hook(lambda module, args: _with_other_even_rows(args[0])),
        mlp.register_forward_hook(lambda module, args, output: _with_other_even_rows(output)),
    ):
        [disturbed] = probe.logits([example])

    odd_first = torch.tensor([*range(1, length, 2), *range(0, length, 2)], device=probe.device)
    with last.on_first(odd_first, length // 2):
        [actual] = probe.logits([example])

    require(difference(disturbed[1::2], expected[1::2]) <= UNMOVED, "it reaches other positions")
    require(probe.agree([actual[1::2]], [expected[1::2]]), "it depends on the position")


def _with_other_even_rows(states: torch.Tensor) -> torch.Tensor:
    changed = states.clone()
    changed[:, ::2] = states[:, ::2].flip(-1) + 1
    return changed
