"""Runs a batch of prompts and then one token at a time, on transformers' own cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from llmft.model.forward.network import Network

Prompts = Sequence[Sequence[int]]


class Decoder:
    """For one batch. If it neither `caches` nor is given prompts of several lengths, any model will do."""

    steps_between_looks = 1
    """At which rows have ended. A look makes the host wait for the device."""

    def __init__(self, network: Network, device: torch.device, caches: bool = True):
        self.network, self.device, self._caches = network, device, caches
        self.cache: dict[str, Any] = {}
        """Under the name that the model takes it by."""
        self._takes = inspect.signature(network.model.forward).parameters
        self._encoded: torch.Tensor | None = None

    def start(self, prompts: Prompts, rows: torch.Tensor, new_tokens: int, pad_id: int = 0) -> torch.Tensor:
        """Each row's first logits. `rows` are numbers of prompts, so that one prompt runs once for all its answers."""
        logits = self.prefill(prompts, pad_id)
        self.keep(rows)
        return logits[rows]

    def prefill(self, prompts: Prompts, pad_id: int) -> torch.Tensor:
        has_encoder, ones = self.network.kind.has_encoder, [[1] * len(prompt) for prompt in prompts]
        self._ids, self.mask = (
            padded(rows, [fill] * len(rows), not has_encoder).to(self.device)
            for rows, fill in ((prompts, pad_id), (ones, 0))
        )
        if not has_encoder:
            return self._forward(self._ids.shape[1])
        source, self._ids = self._ids, self._ids.new_full((len(prompts), 1), decoder_start(self.network.model))
        return self._forward(1, input_ids=source)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        if not self.network.kind.has_encoder:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        return self._forward(1 if self._caches else self._ids.shape[1])

    def keep(self, rows: torch.Tensor) -> None:
        self._ids, self.mask = self._ids[rows], self.mask[rows]
        self._encoded = None if self._encoded is None else self._encoded[rows]
        for cache in self.cache.values():
            cache.reorder_cache(rows)

    def idle(self) -> None:
        """A pass with a step's collectives, for a rank whose own answers have ended."""
        self.cache, self._ids, self.mask = {}, self._ids[:1, -1:], torch.ones_like(self.mask[:1, :1])
        self._encoded = None if self._encoded is None else self._encoded[:1, :1]
        self._forward(1)

    def call(self, attention: str | None = None, **inputs: Any) -> Any:
        wishes = {"logits_to_keep": 1, "output_router_logits": False}
        self.network.use_attention(attention or self.network.paths.padded_attention)
        inputs |= {name: wishes[name] for name in wishes if name in self._takes} | self.cache
        return self.network.model(**inputs, use_cache=self._caches, return_dict=True)

    def _forward(self, count: int, **inputs: Any) -> torch.Tensor:
        """Over the last `count` tokens."""
        inputs["decoder_input_ids" if self.network.kind.has_encoder else "input_ids"] = self._ids[:, -count:]
        if self._encoded is not None:
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=self._encoded)  # type: ignore[arg-type]
        if "position_ids" in self._takes and self._caches and not self.network.kind.has_encoder:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -count:]
        outputs = self.call(attention_mask=self.mask, **inputs)
        self._encoded = getattr(outputs, "encoder_last_hidden_state", None)
        if self._caches:
            self.cache = {name: value for name, value in outputs.items() if hasattr(value, "reorder_cache")}
        return outputs.logits[:, -1]


def padded(rows: Prompts, fills: Sequence[int], on_the_left: bool = True) -> torch.Tensor:
    width = max(map(len, rows))
    spares = ([fill] * (width - len(row)) for row, fill in zip(rows, fills, strict=True))
    return torch.tensor([[*s, *row] if on_the_left else [*row, *s] for row, s in zip(rows, spares, strict=True)])


def decoder_start(model: Any) -> int:
    settings = model.generation_config
    return settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
