"""The gated delta rule within each example of a packed row, as an operator that autograd and the compiler know.

At each token a head's state S shrinks by exp(decay), takes in rate x key x (value - key S), and gives query S.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

CHUNK = 64


class Scan(NamedTuple):
    """Where a packed row's examples lie."""

    positions: torch.Tensor
    boundaries: torch.Tensor
    chunks: torch.Tensor
    """For each chunk, its example and its number there."""


def scan_of(lengths: Sequence[int], positions: torch.Tensor, boundaries: torch.Tensor) -> Scan:
    chunks = [(example, number) for example, length in enumerate(lengths) for number in range(-(-length // CHUNK))]
    return Scan(positions, boundaries, torch.tensor(chunks, dtype=torch.int32).to(boundaries.device, non_blocking=True))


def delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    rate: torch.Tensor,
    scale: float,
    scan: Scan,
) -> torch.Tensor:
    """Of `[1, tokens, heads, head size]` and `[1, tokens, heads]`. Several heads may share their queries and keys."""
    states = [query.to(value.dtype), key.to(value.dtype), value, decay.float(), rate.float()]
    return forward(*(part.contiguous() for part in states), scan.boundaries, scan.chunks, scale)[0]


def plain_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    rate: torch.Tensor,
    scale: float,
    scan: Scan,
) -> torch.Tensor:
    """The same in torch's own operators, for a short row."""
    query, key = (part.repeat_interleave(value.shape[2] // key.shape[2], 2) for part in (query, key))
    query, key, value, rate, sums = (part[0].transpose(0, 1) for part in (query, key, value, rate, decay.cumsum(1)))
    places = torch.arange(key.shape[1], device=key.device)
    is_seen = (places <= places[:, None]) & (places >= (places - scan.positions[0])[:, None])
    left = (sums.unsqueeze(2) - sums.unsqueeze(1)).masked_fill(~is_seen, -torch.inf).exp()
    overlaps, rate = (key @ key.mT * left).tril(-1), rate.unsqueeze(2)
    written = torch.linalg.solve_triangular(rate * overlaps, rate * value, upper=False, unitriangular=True)
    return (scale * (query @ key.mT * left) @ written).transpose(0, 1).unsqueeze(0)


@torch.library.custom_op("llmft::delta_rule", mutates_args=())
def forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    rate: torch.Tensor,
    boundaries: torch.Tensor,
    chunks: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The output, and for backward each chunk's running decays and its inverse."""
    from llmft.kernels import delta_rule_fla

    return delta_rule_fla.forward([query, key, value, decay, rate], boundaries, chunks, scale)


@forward.register_fake
def _output_shapes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decay: torch.Tensor, *rest: Any) -> Any:
    return torch.empty_like(value), torch.empty_like(decay), key.new_empty(*decay.shape, CHUNK)


@torch.library.custom_op("llmft::delta_rule_backward", mutates_args=())
def _gradients(
    tensors: Sequence[torch.Tensor], boundaries: torch.Tensor, chunks: torch.Tensor, scale: float
) -> list[torch.Tensor]:
    from llmft.kernels import delta_rule_fla

    return delta_rule_fla.gradients([tensor.contiguous() for tensor in tensors], boundaries, chunks, scale)


@_gradients.register_fake
def _gradient_shapes(tensors: Sequence[torch.Tensor], *rest: Any) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[:5]]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    query, key, value, _, rate, boundaries, chunks, ctx.scale = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(query, key, value, output[1], rate, output[2], boundaries, chunks)


def _backward(ctx: Any, d_output: torch.Tensor, *unused: Any) -> tuple[torch.Tensor | None, ...]:
    *saved, boundaries, chunks = ctx.saved_tensors
    return *_gradients([*saved, d_output], boundaries, chunks, ctx.scale), None, None, None


forward.register_autograd(_backward, setup_context=_remember)
