"""The weights that a run started with, as a reference for answers that cannot be known beforehand."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from llmft.sharding.apply import reshard
from llmft.sharding.tensors import local_part


class FirstWeights:
    """This rank's shards of those that train, on the host. So the reference runs on the model's very own path."""

    def __init__(self, model: nn.Module):
        reshard(model)
        self._model, self._first = model, [part.to("cpu", copy=True) for part in _trained_parts(model)]

    @contextlib.contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Between steps, when the gradients' memory is free to hold the trained weights."""
        reshard(self._model)
        self._model.zero_grad()
        parts = _trained_parts(self._model)
        trained = [part.clone() for part in parts]
        try:
            _copy(parts, self._first)
            yield
        finally:
            reshard(self._model)
            if torch.cuda.is_initialized() and any(part.is_cpu for part in parts):
                # Offloaded weights may still be on their way to the GPU.
                torch.cuda.synchronize()
            _copy(parts, trained)


def _trained_parts(model: nn.Module) -> list[torch.Tensor]:
    return [local_part(weight.data) for weight in model.parameters() if weight.requires_grad]


def _copy(parts: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    for part, own in zip(parts, values, strict=True):
        part.copy_(own)
