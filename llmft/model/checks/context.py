"""Checks that ranks which share a row get what one rank gets, and names a layer with which they do not."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from llmft.batches.microbatch import Layout
from llmft.model.checks.probe import Probe, difference, require
from llmft.parallel import ranks
from llmft.parallel.context import ContextGroup


def check_context(probe: Probe, blocks: Sequence[nn.Module], context: ContextGroup, length: int) -> None:
    require(not probe.model.reads_every_position, "its class has a forward or a loss of its own")
    examples = [probe.example(length), probe.example(length // 2 + -(length + length // 2) % context.size)]
    parts = [part for block in blocks for part in block.children()]

    def run(probe: Probe) -> tuple[list[torch.Tensor], dict[nn.Module, torch.Tensor]]:
        outputs: dict[nn.Module, torch.Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for part in parts:
                hooks.enter_context(part.register_forward_hook(functools.partial(_note, outputs)))
            return probe.steady.logits(examples, Layout.PACKED), outputs

    (expected, whole), (actual, own) = run(probe), run(probe.on(context=context))
    rows = [part for part in own if own[part].shape[:2] == (1, whole[part].shape[1] / context.size)]
    differs = ranks.gather([difference(own[part], context.own(whole[part])) > 3 * probe.rounding for part in rows])
    for part, *verdicts in zip(rows, *differs, strict=True):
        require(not any(verdicts), f"its {type(part).__name__} needs a whole example on one rank")
    require(probe.agree(actual, expected), "its logits then differ from its own")


def _note(outputs: dict[nn.Module, torch.Tensor], part: nn.Module, inputs: Any, output: Any) -> None:
    output = output[0] if isinstance(output, tuple) else output
    if torch.is_tensor(output) and output.ndim == 3:
        outputs[part] = output.clone()
