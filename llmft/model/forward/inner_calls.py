"""Lets a callback or a subclass call the transformers model within a `LanguageModel` as it would call any other."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel


class InnerCalls:
    """Each call of the model or of one of its submodels runs within `ordinary`, unless it is part of another call."""

    def __init__(self, model: nn.Module, ordinary: Callable[[], contextlib.AbstractContextManager[None]]):
        self._ordinary = ordinary
        self._open: list[contextlib.ExitStack] = []
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                part.register_forward_pre_hook(self._begin)
                part.register_forward_hook(self._end, always_call=True)

    @contextlib.contextmanager
    def own(self) -> Iterator[None]:
        """For llmft's calls, which set the model up themselves."""
        self._open.append(contextlib.ExitStack())
        try:
            yield
        finally:
            self._open.pop()

    def _begin(self, part: nn.Module, arguments: Any) -> None:
        self._open.append(call := contextlib.ExitStack())
        if len(self._open) == 1:
            call.enter_context(self._ordinary())

    def _end(self, part: nn.Module, arguments: Any, output: Any) -> None:
        self._open.pop().close()
