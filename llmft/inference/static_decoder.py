"""A decoder whose tensors stay in their places, so that a GPU replays each step from a graph, without the host."""

import weakref
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from llmft.hardware.precision import in_compute_dtype
from llmft.inference.decoder import Decoder, Prompts
from llmft.inference.graphs import Graphs, Work
from llmft.kernels.cached_attention import Rows, cached_attention
from llmft.model.checks.probe import require
from llmft.model.forward.network import Network

_CACHED_ATTENTION = "llmft_cached"
# A step of fewer rows is no faster.
_FEWEST_ROWS = 64
# So many ended rows cost more than recording a graph without them does.
_WORTH_A_GRAPH = 160


class StaticDecoder(Decoder):
    """Rows that have ended attend to nothing. Once there are enough of them, a smaller graph takes over."""

    steps_between_looks = 4
    _going: torch.Tensor
    """For each of the loop's rows, its place among the graph's."""
    _tokens: torch.Tensor
    _has_ended: torch.Tensor
    _replay: Work | None

    def __init__(self, network: Network, device: torch.device, graphs: Graphs):
        super().__init__(network, device)
        self._graphs = graphs

    def start(self, prompts: Prompts, rows: torch.Tensor, new_tokens: int, pad_id: int = 0) -> torch.Tensor:
        logits, length = self.prefill(prompts, pad_id), self.mask.shape[1]
        [cache] = self.cache.values()
        last = torch.full((1,), length - 1, device=self.device)
        self.rows = Rows(torch.arange(len(rows), device=self.device), (length - self.mask.sum(1))[rows], last)
        for number, layer in enumerate(cache.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized:
                cache.layers[number] = _InPlace(layer, self, rows, length, new_tokens)
            else:
                require(getattr(layer, "keys", None) is None, f"its cache has a {type(layer).__name__}")
        cache.reorder_cache(rows)
        self._resize()
        return logits[rows]

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        self._tokens[self._going] = tokens
        if self._replay is not None:
            return self._replay()[self._going]
        logits = self._graphs.rehearse(self._forward_in_place)[self._going]
        self._replay = self._graphs.capture(self._forward_in_place)
        return logits

    def keep(self, rows: torch.Tensor) -> None:
        self._going, (slots, starts, last) = self._going[rows], self.rows
        if len(slots) > _FEWEST_ROWS and len(slots) - len(rows) >= min(len(slots) / 2, _WORTH_A_GRAPH):
            self.rows = Rows(slots[self._going], starts[self._going], last)
            next(iter(self.cache.values())).reorder_cache(self._going)
            self._resize()
        else:
            self._has_ended.fill_(True).index_fill_(0, self._going, False)

    def _resize(self) -> None:
        self._going = torch.arange(len(self.rows.slots), device=self.device)
        self._tokens, self._has_ended = torch.zeros_like(self._going), torch.zeros_like(self._going, dtype=torch.bool)
        self._replay = None

    def _forward_in_place(self) -> torch.Tensor:
        starts, last = self.rows.starts, self.rows.last.add_(1)
        starts.copy_(torch.where(self._has_ended, last, starts))
        inputs = {"input_ids": self._tokens[:, None], "position_ids": (last - starts)[:, None], "cached": self.rows}
        return self.call(_CACHED_ATTENTION, **inputs).logits[:, -1]


class _InPlace(DynamicLayer):
    """A layer's keys and values, with room for all to come. A row keeps its slot to the end."""

    def __init__(self, layer: Any, decoder: StaticDecoder, rows: torch.Tensor, length: int, new_tokens: int):
        super().__init__()
        # Not the decoder itself, or the two would hold each other, and their memory, until a garbage collection.
        self._decoder, dtype = weakref.proxy(decoder), decoder.network.paths.compute_dtype
        self.is_sliding, self.is_initialized = layer.is_sliding, True
        for name in ("keys", "values"):
            _, heads, count, size = (known := getattr(layer, name)).shape
            setattr(self, name, room := known.new_empty((len(rows), heads, length + new_tokens, size), dtype=dtype))
            room[:, :, length - count : length] = known[rows]

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *unused: Any, **options: Any) -> Any:
        slots, _, last = self._decoder.rows
        rooms: Any = self.keys, self.values
        for room, new in zip(rooms, (key_states, value_states), strict=True):
            room[slots, :, last] = new[:, :, 0].to(room.dtype)
        return rooms

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        pass


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    cached: Rows,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    require(not getattr(module, "attention_chunk", None), "it attends in chunks")
    require(key.shape == value.shape, "its keys and values differ in size")
    scoring = query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux
    return cached_attention(in_compute_dtype(query)[:, :, 0], key, value, cached, *scoring).unsqueeze(1), None


AttentionInterface.register(_CACHED_ATTENTION, _attention)
