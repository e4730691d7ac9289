"""Exports the model when training ends."""

from collections.abc import Collection
from pathlib import Path

import torch
from composer import Callback, Logger, State

from llmft.checkpoint.export import export_model
from llmft.model.causal_lm import CausalLM


class Export(Callback):
    def __init__(self, folder: str | Path, dtype: torch.dtype = torch.float32, stop_token_ids: Collection[int] = ()):
        self.folder = Path(folder)
        self.dtype = dtype
        self.stop_token_ids = stop_token_ids
        self._exported_step: int | None = None

    def batch_end(self, state: State, logger: Logger) -> None:
        # Before the last evaluation: that may fail, and some models rescale their weights in eval mode.
        if state.max_duration is not None and state.timestamp >= state.max_duration:
            self._export(state)

    def fit_end(self, state: State, logger: Logger) -> None:
        if self._exported_step != state.timestamp.batch.value:
            self._export(state)

    def _export(self, state: State) -> None:
        self._exported_step = state.timestamp.batch.value
        assert isinstance(state.model, CausalLM)
        export_model(state.model, self.folder, self.dtype, self.stop_token_ids)
