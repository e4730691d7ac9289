"""The product of a linear layer that trains. Backward casts no gradient, and adds the input's within a product."""

from typing import Any

import torch


def trained_product(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output in the type of `states`, and those again. Only one further call of this may take them."""
    narrow = weight.detach().to(states.dtype)
    output, passed_on = _UnfilledOutput.apply(states, weight, bias, narrow)
    # A recomputed block stops before its last layer's product, as backward has all that it needs.
    with torch.no_grad():
        rows, filled = _rows(states), _rows(output.detach())
        if bias is None:
            torch.mm(rows, narrow.T, out=filled)
        else:
            torch.addmm(bias.to(states.dtype), rows, narrow.T, out=filled)
    return output, passed_on


class _UnfilledOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, bias: Any, narrow: torch.Tensor) -> Any:
        ctx.save_for_backward(states, narrow)
        ctx.set_materialize_grads(False)
        ctx.widening = {"out_dtype": weight.dtype} if states.is_cuda and weight.itemsize > states.itemsize else {}
        return states.new_empty(*states.shape[:-1], len(weight)), states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Any, d_states: Any) -> tuple[torch.Tensor | None, ...]:
        if d_output is None:
            return d_states, None, None, None
        (states, narrow), d_rows = ctx.saved_tensors, _rows(d_output)
        if d_states is not None:
            _rows(d_states).addmm_(d_rows, narrow)
        elif ctx.needs_input_grad[0]:
            d_states = (d_rows @ narrow).view(states.shape)
        d_bias = d_rows.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return d_states, torch.mm(d_rows.T, _rows(states), **ctx.widening), d_bias, None


def _rows(states: torch.Tensor) -> torch.Tensor:
    return states.reshape(-1, states.shape[-1])
