"""Spares a recomputed block the work that backward does not need done again: attention, and its last products."""

import collections
import functools
from dataclasses import dataclass
from typing import Any

import torch

from llmft.runtime import compat

# Only kernels without dropout. Leaving out one with it would give the later layers other random numbers.
_ATTENTION = ("llmft::tiled_attention", "torch_attn::_varlen_attn", "aten::_scaled_dot_product_flash_attention_for_cpu")
_PRODUCTS = (
    "aten::mm",
    "aten::mm.out",
    "aten::addmm",
    "aten::addmm.out",
    "llmft::adapted_products",
    "llmft::adapted_mlp",
    "llmft::nf4_product",
    "llmft::grouped_product",
)


@dataclass(frozen=True)
class IdleProducts:
    """Those that only the block's output depends on. torch's own checkpoint cannot stop within a compiled graph."""

    products: tuple[tuple[str, int], ...] = ()
    """All of a pass, each with its width. A pass with others has another graph, and none is left out there."""
    numbers: frozenset[int] = frozenset()


class Passes:
    """For one call of a block. `contexts` is for torch's `checkpoint`."""

    def __init__(self, keeps_attention: bool, idle: IdleProducts):
        self._keeps_attention, self._idle = keeps_attention, idle
        self._attention: collections.deque[list[torch.Tensor]] = collections.deque()
        self._blanks: list[Any] = []
        self._turn = 0
        self.products: tuple[tuple[str, int], ...] = ()

    def contexts(self) -> tuple[Any, Any]:
        return compat.Intercepting(self._first), compat.Intercepting(self._second)

    def _first(self, name: str, run: Any, options: dict[str, Any]) -> Any:
        output = run()
        if name in _ATTENTION and self._keeps_attention:
            self._attention.append([part.detach() for part in output])
        elif name in _PRODUCTS:
            self.products += ((name, (output[0] if isinstance(output, list) else output).shape[-1]),)
            self._blanks.append(compat.map_leaves(torch.Tensor, _maker_of_its_like, output))
        return output

    def _second(self, name: str, run: Any, options: dict[str, Any]) -> Any:
        if name in _ATTENTION and self._attention:
            return tuple(self._attention.popleft())
        if name in _PRODUCTS:
            number, self._turn = self._turn, self._turn + 1
            if number in self._idle.numbers and self.products == self._idle.products:
                # If anything did depend on it, the run would stop.
                if "out" in options:
                    return options["out"].fill_(torch.nan)
                return compat.map_leaves(functools.partial, lambda make: make().fill_(torch.nan), self._blanks[number])
        return run()


def _maker_of_its_like(tensor: torch.Tensor) -> functools.partial:
    layout = tensor.shape, tensor.stride()
    return functools.partial(torch.empty_strided, *layout, dtype=tensor.dtype, device=tensor.device)
