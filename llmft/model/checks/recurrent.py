"""Compares the recurrent layers' kernels with the formula in fp32, at the sizes that the model calls them with."""

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from llmft.batches.microbatch import Layout
from llmft.kernels import delta_rule
from llmft.kernels.convolution import convolution, plain_convolution
from llmft.model.checks.probe import Probe, difference, require

_LENGTHS = [2 * delta_rule.CHUNK + 5, 1, delta_rule.CHUNK - 6]
# One layer's rounding, not a whole model's.
_ROUNDING = 0.02


class _Sizes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[tuple[torch.Size, torch.Size]] = set()
        self.convolutions: set[tuple[torch.Size, int, bool]] = set()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.ops.llmft.delta_rule.default:
            self.seen.add((arguments[1].shape[2:], arguments[2].shape[2:]))
        elif function is torch.ops.llmft.convolution.default:
            self.convolutions.add((arguments[1].shape, *arguments[4:]))
        return function(*arguments, **options or {})


def suits_recurrent_kernels(probe: Probe) -> bool:
    """In fp32 they would round to tf32, and fp16 lacks the range for Mamba's use of them."""
    return probe.device.type == "cuda" and probe.paths.compute_dtype == torch.bfloat16


def check_recurrent_kernels(probe: Probe, length: int) -> None:
    with _Sizes() as sizes:
        probe.logits([probe.example(length)], Layout.PACKED)
    for keys, values in sizes.seen:
        _check_delta_rule(probe, keys, values)
    for shape, dilation, has_silu in sizes.convolutions:
        _check_convolution(probe, shape, dilation, has_silu)


@torch.enable_grad()
def _check_convolution(probe: Probe, shape: torch.Size, *settings: Any) -> None:
    device, dtype = probe.device, probe.paths.compute_dtype
    positions = torch.cat([torch.arange(length, device=device) for length in _LENGTHS])
    direction, rows, weight, bias = (
        torch.randn(size, device=device).to(dtype).float().requires_grad_()
        for size in (*[(len(positions), shape[0])] * 2, shape, shape[:1])
    )
    ours = convolution(rows.to(dtype), weight, bias, positions, *settings).float()
    exact = plain_convolution(rows, weight, bias, positions, *settings)
    _require_the_same(ours, exact, [rows, weight, bias], direction)


@torch.enable_grad()
def _check_delta_rule(probe: Probe, keys: torch.Size, values: torch.Size) -> None:
    device, dtype, tokens = probe.device, probe.paths.compute_dtype, sum(_LENGTHS)
    positions = torch.cat([torch.arange(length, device=device) for length in _LENGTHS]).unsqueeze(0)
    boundaries = torch.tensor([0, *_LENGTHS], device=device).cumsum(0, dtype=torch.int32)
    scan = delta_rule.scan_of(_LENGTHS, positions, boundaries)
    query, key, value, direction = (
        nn.functional.normalize(torch.randn(1, tokens, *size, device=device), dim=-1).to(dtype).float()
        for size in (keys, keys, values, values)
    )
    decay, rate = torch.rand(2, 1, tokens, values[0], device=device)
    leaves = [part.requires_grad_() for part in (query, key, value, decay / -8, rate.clone())]
    ours = delta_rule.delta_rule(query, key, value.to(dtype), leaves[3], leaves[4], 0.5, scan).float()
    exact = delta_rule.plain_delta_rule(query, key, value, leaves[3], leaves[4], 0.5, scan)
    _require_the_same(ours, exact, leaves, direction)


def _require_the_same(ours: torch.Tensor, exact: torch.Tensor, leaves: list[Any], direction: torch.Tensor) -> None:
    actual, expected = ([out, *torch.autograd.grad(out, leaves, direction)] for out in (ours, exact))
    require(max(map(difference, actual, expected)) <= _ROUNDING, "they differ from the formula")
