"""Gets all ranks out of a pass in which one has run out of memory.

Microbatches of one kind have the same collectives. So the rank that failed joins the rest of them with zeros, and the
others, which would wait for it for ever, reach the end of the pass and hear of the failure there. The ranks that
share its row hear of it before their next exchange, and do as it does.
"""

import gc
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from llmft.hardware.device_memory import is_out_of_memory
from llmft.parallel import ranks
from llmft.parallel.context import ContextGroup, PeerRanOut
from llmft.sharding.apply import abandon_passes
from llmft.sharding.exchange import Exchange
from llmft.sharding.journal import Collective, Journal

Result = TypeVar("Result")


class PassFailed(Exception):
    """Raised on every rank, with the model ready for a new pass. Its gradients are incomplete."""

    def __init__(self, on_this_rank: bool):
        self.on_this_rank = on_this_rank


class Recovery:
    """With several ranks, it can recover only from a kind of pass that has once run to its end."""

    def __init__(self, model: nn.Module, journal: Journal, context: ContextGroup | None = None):
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._whole_passes: dict[Hashable, list[Collective]] = {}
        self._kind: Hashable = None
        self._model, self._journal, self._context = model, journal, context
        # A field that torch has renamed shall fail now, and not in the middle of a recovery.
        abandon_passes(model)

    def begin(self, work: str, exchange: Exchange) -> None:
        """Every rank must call this before each microbatch. It ends the pass before."""
        self.end()
        exchange.apply(self._units)
        self._kind, self._journal.entries = (work, exchange.gathers, exchange.reduces_replicas), []

    def end(self) -> None:
        if self._kind is None:
            return
        kind, entries = self._close()
        if self._context is not None:
            self._context.tell(False).wait()
        if ranks.largest(False, within_step=True):
            raise PassFailed(on_this_rank=False)
        self._whole_passes[kind] = entries

    def attempt(self, work: Callable[[], Result], drop_results: Callable[[], None] = lambda: None) -> Result:
        """`work` calls `begin` and `end`. `drop_results` lets go of whatever holds its outputs."""
        told = None
        try:
            return work()
        except PassFailed:
            remaining = None
        except Exception as error:
            if not is_out_of_memory(error) or (remaining := self._remaining()) is None:
                raise
            if self._context is not None and not isinstance(error, PeerRanOut):
                # Without waiting, since the others may first need this rank in a gather.
                told = self._context.tell(True)
        # Only here, outside the handler, has the traceback let go of the activations.
        drop_results()
        self._release()
        if remaining is not None:
            for collective in remaining:
                collective.join_with_zeros()
            if told is not None:
                told.wait()
            ranks.largest(True, within_step=True)
        raise PassFailed(on_this_rank=remaining is not None)

    def _close(self) -> tuple[Hashable, list[Collective]]:
        kind, entries, self._kind, self._journal.entries = self._kind, self._journal.entries, None, None
        return kind, entries or []

    def _remaining(self) -> list[Collective] | None:
        """None if it is not known what the other ranks wait for."""
        kind, done = self._close()
        if kind and ranks.world_size() == 1:
            return []
        whole = self._whole_passes.get(kind)
        return whole[len(done) :] if whole is not None and whole[: len(done)] == done else None

    def _release(self) -> None:
        # Other streams may still be using the buffers.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        abandon_passes(self._model)
        gc.collect()
        torch.cuda.empty_cache()
