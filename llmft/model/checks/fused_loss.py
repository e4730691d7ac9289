"""Checks that the logits can be computed from the head's input, outside the model's forward pass."""

from typing import Any

import torch
from torch import nn

from llmft.kernels.cross_entropy import LogitTransform
from llmft.model.checks.probe import Probe, difference, require

# A soft cap hides in small logits.
_AMPLIFICATION = 64
_HUGE = 2.0**40
_TINY = 2.0**-20


def check_fused_loss(probe: Probe, length: int) -> LogitTransform:
    head = probe.model.kind.head(probe.model.model)
    require(type(head) is nn.Linear, "the model's head is not a plain linear layer")
    transform = _measure_transform(probe, head, length)
    example = probe.example(length)
    with head.register_forward_pre_hook(lambda module, inputs: inputs[0] * _AMPLIFICATION):
        expected = probe.logits([example])
        actual = probe.on(logit_transform=transform).logits([example])
    require(
        actual[0].shape == expected[0].shape and probe.agree(actual, expected),
        "the model's logits are not its head's output",
    )
    return transform


def _measure_transform(probe: Probe, head: nn.Linear, length: int) -> LogitTransform:
    """Put known fp32 values in place of the head's output, and see what the model makes of them."""
    fed: list[torch.Tensor] = []

    def feed(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        ramp = torch.linspace(-200, 200, output.shape[-1], device=output.device).expand(output.shape).clone()
        ramp[..., 0, 0], ramp[..., 0, 1] = _TINY, _HUGE
        fed.append(ramp)
        return ramp.clone()

    with head.register_forward_hook(feed):
        [logits] = probe.logits([probe.example(length)])
    require(
        len(fed) == 1 and fed[0].shape == (1, *logits.shape), "the model does not call its head once on every position"
    )
    scale, at_huge = logits[0, 0].item() / _TINY, logits[0, 1].item()
    transform = LogitTransform(
        1.0 if abs(scale - 1) < 1e-6 else scale, at_huge if at_huge < scale * _HUGE / 2 else None
    )
    require(
        difference(transform(fed[0][0, 1:]), logits[1:]) < 1e-6,
        "the model changes its logits by more than a scale and a soft cap",
    )
    return transform
