"""Keeps the states between blocks in bf16 without FSDP, as they are with it. Autocast alone leaves them in fp32."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from llmft.model.checks.probe import Probe, problem_of, require


def narrow_stream(probe: Probe, blocks: Sequence[nn.Module], length: int) -> bool:
    """Has the embeddings give bf16, unless the model fails on that or returns to fp32 anyway."""
    embeddings = [part for part in probe.model.modules() if isinstance(part, nn.Embedding)]
    example = probe.example(length)
    expected = probe.logits([example])
    hooks = [embedding.register_forward_hook(_to_compute_dtype) for embedding in embeddings]
    dtypes = set()

    def record(block: nn.Module, args: Any, output: Any) -> None:
        dtypes.add((output if torch.is_tensor(output) else output[0]).dtype)

    def check() -> None:
        with contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_hook(record))
            require(probe.agree(probe.logits([example]), expected), "its logits change")
        require(dtypes == {torch.bfloat16}, "its blocks give fp32")

    if problem_of(check) is None:
        return True
    for hook in hooks:
        hook.remove()
    return False


def _to_compute_dtype(embedding: nn.Module, args: Any, output: Any) -> Any:
    if torch.is_tensor(output) and torch.is_autocast_enabled(output.device.type):
        return output.to(torch.get_autocast_dtype(output.device.type))
    return output
