"""Context parallelism: ranks that each hold a part of one packed row, and trade it for some heads of the whole row."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.distributed as dist

from llmft.parallel import ranks
from llmft.runtime import compat


class PeerRanOut(torch.OutOfMemoryError):
    """Another rank of the context has, and will join none of this pass's exchanges."""


@dataclass(frozen=True)
class ContextGroup:
    """Its ranks make the same calls. It holds process groups by name, which the compiler takes for constants."""

    name: str
    host_name: str
    is_live: torch.Tensor = field(default_factory=lambda: torch.tensor(True))

    @property
    def size(self) -> int:
        return _place(self.name)[0]

    @property
    def rank(self) -> int:
        return _place(self.name)[1]

    def rehearsing(self) -> Self:
        """With the same shapes and the same compiled graphs, but each rank gets its own values back."""
        return replace(self, is_live=torch.tensor(False))

    def own(self, row: torch.Tensor) -> torch.Tensor:
        """This rank's part of `[1, tokens, ...]`."""
        return row.unflatten(1, (self.size, -1))[:, self.rank].contiguous()

    def whole(self, part: torch.Tensor) -> torch.Tensor:
        """The reverse."""
        return self._exchange(part.expand(self.size, *part.shape[1:])).flatten(0, 1).unsqueeze(0)

    def by_heads(
        self,
        function: Callable[..., torch.Tensor],
        queries: Sequence[torch.Tensor],
        keys: Sequence[torch.Tensor] = (),
        weights: Sequence[torch.Tensor | None] = (),
    ) -> torch.Tensor:
        """This rank's tokens of `function(*queries, *keys, *weights)`, which runs on all tokens and some heads.

        Those are `[tokens, heads, ...]`, but `weights` are `[heads, ...]`. Several heads may share a head of `keys`.
        Where the ranks do not divide those, each is copied, and the queries' heads are filled up with zeros.
        """
        size, key_heads = self.size, keys[0].shape[1] if keys else 1
        copies = next(count for count in range(1, size + 1) if key_heads * count % size == 0)
        group = queries[0].shape[1] // key_heads

        def filled(states: torch.Tensor) -> torch.Tensor:
            spare = (0, 0) * (states.ndim - 2) + (0, -group % copies)
            return torch.nn.functional.pad(states.unflatten(1, (key_heads, group)), spare).flatten(1, 2)

        def spread(states: torch.Tensor) -> torch.Tensor:
            return self._exchange(states.unflatten(1, (size, -1)).transpose(0, 1)).flatten(0, 1)

        output = function(
            *[spread(filled(states)) for states in queries],
            *[spread(states.repeat_interleave(copies, 1)) for states in keys],
            *[None if each is None else self.own(filled(each.unsqueeze(0)))[0] for each in weights],
        )
        heads = self._exchange(output.unflatten(0, (size, -1))).transpose(0, 1).flatten(1, 2)
        return heads.unflatten(1, (key_heads, -1))[:, :, :group].flatten(1, 2)

    def joined(self, values: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
        """`count` rows, of which each rank has the `values` at its `places`."""
        return self.summed(values.new_zeros(count, *values.shape[1:]).index_copy(0, places, values))

    def summed(self, values: torch.Tensor) -> torch.Tensor:
        """Over the ranks. All must go on to compute the same loss from it."""
        return _Summed.apply(values, self)

    def tell(self, has_run_out: bool) -> Any:
        """Once a pass: as soon as this rank has run out, or else at the end. The result has a `wait`."""
        return _tell(self.host_name, torch.tensor(int(has_run_out)))

    def _exchange(self, parts: torch.Tensor) -> torch.Tensor:
        return _exchange(parts.contiguous(), self.is_live, self.name, self.host_name)


@functools.cache
def context_group(world: object, size: int) -> ContextGroup:
    """Every rank must call this. Neighbours share a row, since they share a node."""
    members = torch.arange(ranks.world_size()).view(-1, size).tolist()
    return ContextGroup(*(ranks.new_step_group(members, backend).group_name for backend in (None, "gloo")))


@torch.compiler.assume_constant_result
def _place(name: str) -> tuple[int, int]:
    group = compat.process_group_named(name)
    return group.size(), group.rank()


def _tell(host_name: str, flag: torch.Tensor) -> Any:
    return dist.all_reduce(flag, dist.ReduceOp.MAX, compat.process_group_named(host_name), async_op=True)


def _require_all(host_name: str) -> None:
    """Before each collective, once its memory is there. The hosts wait for each other, and no device does."""
    _tell(host_name, flag := torch.tensor(0)).wait()
    if flag:
        raise PeerRanOut("another rank of this context is out of memory")


@torch.library.custom_op("llmft::exchange", mutates_args=())
def _exchange(parts: torch.Tensor, is_live: torch.Tensor, name: str, host_name: str) -> torch.Tensor:
    """Sends each rank its row of `parts`, and has each rank's in that row. It is its own reverse."""
    parts, received = parts.contiguous(), parts.new_empty(parts.shape)
    if not is_live:
        return received.copy_(parts)
    _require_all(host_name)
    dist.all_to_all_single(received, parts, group=compat.process_group_named(name))
    return received


@_exchange.register_fake
def _same_shape(parts: torch.Tensor, *unused: Any) -> torch.Tensor:
    return parts.new_empty(parts.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.group = inputs[1:]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _exchange(gradient, *ctx.group), None, None, None


_exchange.register_autograd(_backward, setup_context=_remember)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, group: ContextGroup) -> torch.Tensor:
        ctx.size, total = group.size, own.clone()
        if group.is_live:
            _require_all(group.host_name)
            dist.all_reduce(total, group=compat.process_group_named(group.name))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        # The sum of all ranks' gradients, which are the same.
        return gradient * ctx.size, None
