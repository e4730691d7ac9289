"""Checks that a model takes bf16 from its embeddings, and keeps the states between its blocks so."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from llmft.model.checks.probe import Probe, require


def check_narrow_stream(probe: Probe, blocks: Sequence[nn.Module], length: int) -> None:
    example, dtypes = probe.example(length), set()
    expected = probe.logits([example])

    def record(block: nn.Module, args: Any, output: Any) -> None:
        dtypes.add((output if torch.is_tensor(output) else output[0]).dtype)

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(record))
        require(probe.agree(probe.on(narrows_stream=True).logits([example]), expected), "its logits change")
    require(dtypes == {torch.bfloat16}, "its blocks give fp32")
