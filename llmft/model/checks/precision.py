"""Checks how a model takes to 16 bits: whether it runs at all, and whether the states between blocks may be bf16."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from llmft.activations.tiles import states_of
from llmft.model.checks.probe import Probe, require
from llmft.runtime import ConfigError, first_line

# How torch's errors spell the 16-bit types.
_NAMES_16_BITS = re.compile(r"\b(BFloat16|Half|b?float16)\b")


@contextlib.contextmanager
def explaining_dtype_errors(probe: Probe) -> Iterator[None]:
    """Any other error keeps its traceback, as it may come from a subclass."""
    try:
        yield
    except RuntimeError as error:
        if (dtype := probe.paths.compute_dtype) == torch.float32 or not _NAMES_16_BITS.search(first_line(error)):
            raise
        raise ConfigError(
            f"precision: {type(probe.model.model).__name__} fails in {dtype} ({first_line(error)}); use precision=fp32."
        ) from error


def check_narrow_stream(probe: Probe, blocks: Sequence[nn.Module], length: int) -> None:
    probe, example, dtypes = probe.steady, probe.example(length), set()
    expected = probe.logits([example])

    def record(block: nn.Module, args: Any, output: Any) -> None:
        dtypes.add(states_of(output).dtype)

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(record))
        require(probe.agree(probe.on(narrows_stream=True).logits([example]), expected), "its logits change")
    require(dtypes == {torch.bfloat16}, "its blocks give fp32")
