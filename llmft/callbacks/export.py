"""Exports the model when training ends."""

from collections.abc import Collection

import torch
from composer import Callback, Logger, State

from llmft.callbacks.intervals import is_last_step
from llmft.checkpoint.export_live import export_model
from llmft.checkpoint.storage import Storage
from llmft.model.language_model import LanguageModel


class Export(Callback):
    def __init__(
        self,
        destination: Storage,
        dtype: torch.dtype = torch.float32,
        stop_token_ids: Collection[int] = (),
        merge_adapter: bool = True,
    ):
        self.destination = destination
        self.dtype = dtype
        self.stop_token_ids = stop_token_ids
        self.merge_adapter = merge_adapter
        self._exported_step: int | None = None

    def eval_before_all(self, state: State, logger: Logger) -> None:
        # Before the last evaluation: that may fail, and some models rescale their weights in eval mode.
        if is_last_step(state):
            self.fit_end(state, logger)

    def fit_end(self, state: State, logger: Logger) -> None:
        if self._exported_step != state.timestamp.batch.value:
            self._exported_step = state.timestamp.batch.value
            assert isinstance(state.model, LanguageModel)
            export_model(state.model, self.destination, self.dtype, self.stop_token_ids, self.merge_adapter)
