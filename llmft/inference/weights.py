"""The weights as decoding wants them: gathered once for all tokens, and in the type that products take."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from llmft.runtime import compat
from llmft.sharding.apply import abandon_passes


def bytes_to_gather(model: nn.Module, dtype: torch.dtype) -> int:
    """What `at_hand` takes on top of the weights that train."""
    is_sharded = isinstance(model, FSDPModule)
    weights = model.parameters() if is_sharded else _wider(model, dtype)
    return sum(weight.numel() * min(weight.itemsize, dtype.itemsize) for weight in weights)


@contextlib.contextmanager
def at_hand(model: nn.Module, dtype: torch.dtype | None, whole: bool) -> Iterator[None]:
    """Every rank must call this. Unless they are `whole`, each pass gathers the blocks', and all ranks must make it.

    With a `dtype`, matrices are cast once, and not by autocast for each token.
    """
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    with contextlib.ExitStack() as stack:
        abandon_passes(model)
        stack.callback(abandon_passes, model)
        for unit in units if whole else units[:1]:
            unit.unshard()
            if whole:
                compat.mute_until_abandoned(unit)
        for weight in _wider(model, dtype) if whole and dtype and not units else ():
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.to(dtype)
        yield


def _wider(model: nn.Module, dtype: torch.dtype) -> list[nn.Parameter]:
    weights = (weight for weight in model.parameters() if weight.requires_grad and weight.ndim > 1)
    return [weight for weight in weights if weight.itemsize > dtype.itemsize]
