"""Stand-ins for the functions that transformers' recurrent layers call, which stop at a packed row's boundaries.

A layer hands its keyword arguments on to those functions, so `scan` reaches them as it reaches attention.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from llmft.kernels.convolution import convolution, plain_convolution
from llmft.kernels.delta_rule import Scan, delta_rule
from llmft.parallel.context import ContextGroup
from llmft.runtime import compat

# Mamba 2 is the delta rule at a rate so low that no key erases another's value, with the output scaled up again.
_NO_ERASING = 2.0**-40
_HAS_SILU = {None: False, "silu": True, "swish": True}


def _convolution(
    states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    *,
    scan: Scan,
    context: ContextGroup | None = None,
    **unused: Any,
) -> torch.Tensor:
    """Of `[1, channels, tokens]`."""

    def convolve(rows: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        function = convolution if rows.is_cuda else plain_convolution
        return function(rows, weight, bias, scan.positions[0], dilation, _HAS_SILU[activation])

    # Indexing would give the gradient a transposed layout, and each of its readers would copy it.
    rows = states.squeeze(0).T
    output = convolve(rows, weight, bias) if context is None else context.by_heads(convolve, [rows], (), [weight, bias])
    return output.T.unsqueeze(0)


def _delta_rule(states: list[torch.Tensor], scale: float, scan: Scan, context: ContextGroup | None) -> torch.Tensor:
    query, key, value, decay, rate = states
    if context is None:
        return delta_rule(query, key, value, decay, rate, scale, scan)

    def of_heads(value: Any, decay: Any, rate: Any, query: Any, key: Any) -> torch.Tensor:
        return delta_rule(query[None], key[None], value[None], decay[None], rate[None], scale, scan)[0]

    keys = [part[0].to(value.dtype) for part in (query, key)]
    return context.by_heads(of_heads, [value[0], decay[0], rate[0]], keys).unsqueeze(0)


def _gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    scan: Scan,
    context: ContextGroup | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    if use_qk_l2norm_in_kernel:
        query, key = (part * (part.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (query, key))
    return _delta_rule([query, key, value, g, beta], key.shape[-1] ** -0.5, scan, context), None


def _mamba2(
    states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    *,
    scan: Scan,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    context: ContextGroup | None = None,
    **unused: Any,
) -> torch.Tensor:
    steps = dt.float() + dt_bias
    steps = (nn.functional.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)
    mixed = _delta_rule([C, B, states, steps * A, steps * _NO_ERASING], 1 / _NO_ERASING, scan, context)
    return mixed + D[:, None] * states.float()


_STAND_INS: dict[str, Callable[..., Any] | None] = {
    "causal_conv1d_fn": _convolution,
    "mamba2_chunk_scan": _mamba2,
    # A layer goes on to the two above if this gives nothing.
    "mamba2_split_conv1d_scan_combined": lambda *unused, **options: None,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "torch_recurrent_gated_delta_rule": None,
}


@functools.cache
def stand_in(code: ModuleType) -> None:
    """In the module that holds a layer's class. Calls without `scan` get transformers' results."""
    for name, ours in _STAND_INS.items():
        if (own := getattr(code, name, None)) is not None:
            # With the kernels installed, transformers takes them even in fp32, and tunes them for minutes first.
            setattr(code, name, _either(ours, own, compat.torch_version_of(own) if "delta" in name else own))


def _either(ours: Any, in_training: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def call(states: torch.Tensor, *arguments: Any, scan: Scan | None = None, **options: Any) -> Any:
        if scan is not None:
            return ours(states, *arguments, scan=scan, **options)
        trains = states.requires_grad and states.is_cuda and states.dtype != torch.float32
        return (in_training if trains else otherwise)(states, *arguments, **options)

    return call
