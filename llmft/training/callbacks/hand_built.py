"""llmft's checkpoints for a Trainer that no recipe has built."""

import contextlib
import sys
from typing import Any

import torch
from composer import Logger, State

from llmft.checkpoint.training_state import load_weights
from llmft.config import ModelConfig, SavingConfig
from llmft.config.convert import convert
from llmft.config.validate import check_location
from llmft.export.model_files import ModelFiles
from llmft.model.loading.architecture import load_architecture
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.run.start import find_start
from llmft.runtime import ConfigError, compat
from llmft.training.callbacks.checkpoints import Checkpoints


class Checkpointer(Checkpoints):
    """Saves at each interval and at the end, and resumes from the folder's newest checkpoint.

    Every rank makes one, once the process group has started, and gives it to the Trainer as the last callback.
    """

    def __init__(self, save_folder: str, save_interval: str = "500ba", save_num_checkpoints_to_keep: int = 2):
        settings = {"save_interval": save_interval, "save_num_checkpoints_to_keep": save_num_checkpoints_to_keep}
        config = convert(settings | {"save_folder": save_folder}, SavingConfig)
        check_location(save_folder, "save_folder")
        folder = RunFolder(save_folder)
        # It names no setting of a recipe's, so that neither resumes from the other's checkpoints.
        start = find_start(folder, config, {"model": "hand-built"}, total_steps=sys.maxsize)
        super().__init__(config, folder, start, torch.float32, model_files=None)

    def after_load(self, state: State, logger: Logger) -> None:
        if self._start.weights is not None:
            load_weights(self._start.weights, state.model)
        super().after_load(state, logger)

    def fit_start(self, state: State, logger: Logger) -> None:
        if state.schedulers:
            raise ConfigError(
                "schedulers: the Trainer's own would start again after a resume; "
                "give it llmft.LearningRate(scheduler) as an algorithm."
            )
        with ranks.together():
            if ranks.rank() == 0:
                self._folder.start(None, self._start.identity, b"")
                model: Any = state.model
                self._model_files = ModelFiles.of(model.model, model.kind, model.tokenizer, _source_of(model.model))
                self._export_dtype = self._model_files.source_dtype or self._export_dtype
        super().fit_start(state, logger)

    def close(self, state: State, logger: Logger) -> None:
        self._folder.close()


def _source_of(model: Any) -> ModelConfig | None:
    """None for a model that was built from a config in memory."""
    source = ModelConfig(
        pretrained_model_name_or_path=model.name_or_path,
        revision=compat.commit_of(model.config),
        # Its code is running already.
        trust_remote_code=type(model).__module__.startswith("transformers_modules."),
    )
    with contextlib.suppress(ConfigError):
        return source if model.name_or_path and load_architecture(source) else None
    return None
