"""A gated MLP whose three layers have LoRA. Its widest values are written once, and the gate's result is not kept."""

from collections.abc import Sequence
from typing import Any

import torch

from llmft.kernels.adapted_products import input_gradient, thin_gradients
from llmft.kernels.frozen_products import Frozen, backward_product, dtype_of, forward_product_into, forward_products
from llmft.kernels.normed import Normed, keep, kept
from llmft.kernels.operators import operator

# The kernel holds the gradients of three factors in registers.
HIGHEST_RANK = 32


def adapted_mlp(
    rows: torch.Tensor,
    frozen: Sequence[Frozen],
    factors: Sequence[tuple[torch.Tensor, torch.Tensor]],
    is_gelu: bool,
    normed: Normed | None = None,
) -> torch.Tensor:
    """As for `adapted_products`, the layers being the gate, up and the last, of one rank."""
    weights, scales = map(list, zip(*frozen, strict=True))
    downs, ups = zip(*factors, strict=True)
    dtype = dtype_of(frozen[0])
    rows, down, inner = rows.to(dtype), torch.cat(downs[:2]).to(dtype), torch.stack([*ups[:2], downs[2].T]).to(dtype)
    # Outside the last operator, which a recomputed block may leave out.
    low = rows.detach() @ down.detach().T
    gate, up, gated, last_low = _middle(rows.detach(), low, inner.detach(), weights[:2], scales[:2], is_gelu)
    last_up = ups[2].to(dtype)
    saved = rows, down, inner, last_up, low, gate, up, last_low, *weights, *scales
    if torch.compiler.is_compiling():
        return _output(*saved, gated, is_gelu)
    output = _UnfilledOutput.apply(*saved, normed, is_gelu)
    # A recomputed block stops before this, as backward has all that it needs.
    with torch.no_grad():
        forward_product_into(output.detach(), gated, frozen[2], (last_low, last_up.T))
    return output


def _middle_shapes(rows: torch.Tensor, low: Any, inner: torch.Tensor, *unused: Any) -> tuple[torch.Tensor, ...]:
    return tuple(rows.new_empty(rows.shape[0], inner.shape[side]) for side in (1, 1, 1, 2))


@operator("adapted_gate", _middle_shapes)
def _middle(
    rows: torch.Tensor,
    low: torch.Tensor,
    inner: torch.Tensor,
    weights: list[torch.Tensor],
    scales: list[torch.Tensor | None],
    is_gelu: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    from llmft.kernels.gating_triton import adapted

    gate, up = forward_products(rows, list(zip(weights, scales, strict=True)), [None, None])
    return gate, up, *adapted(gate, up, low.contiguous(), inner.contiguous(), is_gelu)


@torch.library.custom_op("llmft::adapted_mlp", mutates_args=())
def _output(
    rows: torch.Tensor,
    down: torch.Tensor,
    inner: torch.Tensor,
    last_up: torch.Tensor,
    low: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    last_low: torch.Tensor,
    gate_weight: torch.Tensor,
    up_weight: torch.Tensor,
    last_weight: torch.Tensor,
    gate_scales: torch.Tensor | None,
    up_scales: torch.Tensor | None,
    last_scales: torch.Tensor | None,
    gated: torch.Tensor,
    is_gelu: bool,
) -> torch.Tensor:
    """Its backward pass is the whole MLP's."""
    return forward_products(gated, [(last_weight, last_scales)], [(last_low, last_up.T)])[0]


@_output.register_fake
def _output_shape(rows: torch.Tensor, down: Any, inner: Any, last_up: torch.Tensor, *unused: Any) -> torch.Tensor:
    return rows.new_empty(rows.shape[0], last_up.shape[0])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    *saved, _, ctx.is_gelu = inputs
    keep(ctx, None, *saved)


def _backward(ctx: Any, d_output: torch.Tensor) -> tuple[Any, ...]:
    rows, down, inner, last_up, low, gate, up, last_low, *frozen = kept(ctx)
    weights, scales = frozen[:3], frozen[3:]
    d_last_low, d_last_up = thin_gradients(d_output, last_up, last_low)
    lows = torch.cat([low, d_last_low], 1)
    *d_wide, d_low, d_inner = _middle_gradients(gate, up, d_output, lows, inner, weights[2], scales[2], ctx.is_gelu)
    d_rows = input_gradient(d_low, down, d_wide, weights[:2], scales[:2])
    return d_rows, rows.summed_with(d_low), d_inner, d_last_up, *[None] * 12


_output.register_autograd(_backward, setup_context=_remember)


class _UnfilledOutput(torch.autograd.Function):
    """As `_output`, but for the values. In place of `gated` it takes what `rows` stand for."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        *saved, normed, ctx.is_gelu = inputs
        keep(ctx, normed, *saved)
        return _output_shape(*saved)

    backward = staticmethod(_backward)  # type: ignore[assignment]


def _gradient_shapes(gate: torch.Tensor, up: Any, d_output: Any, lows: Any, inner: Any, *unused: Any) -> Any:
    return tuple(map(gate.new_empty, [gate.shape, gate.shape, (gate.shape[0], 2 * inner.shape[2]), inner.shape]))


@operator("adapted_gate_backward", _gradient_shapes)
def _middle_gradients(
    gate: torch.Tensor,
    up: torch.Tensor,
    d_output: torch.Tensor,
    lows: torch.Tensor,
    inner: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None,
    is_gelu: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    from llmft.kernels.gating_triton import adapted_gradients

    d_gated = backward_product([d_output], [(weight, scales)], gate.shape[1], None)
    return adapted_gradients(gate, up, d_gated, lows.contiguous(), inner.contiguous(), is_gelu)
