"""What a run leaves in its folder beside the metrics, and its last words about that."""

import datetime
import shlex
from collections.abc import Mapping
from typing import Any

import composer
import torch
from transformers import PretrainedConfig

from llmft.callbacks import Checkpoints, Export
from llmft.callbacks.best import Best
from llmft.callbacks.export import ExportBest
from llmft.callbacks.samples import Samples
from llmft.checkpoint.model_card import ModelCard, describe_origin
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.start import Start
from llmft.config import Config
from llmft.config.schema import ExportConfig
from llmft.console import say
from llmft.data.sets import summary
from llmft.data.steps import BaseSteps
from llmft.model.source_files import export_dtype
from llmft.parallel import ranks


class Outputs:
    """Every rank makes one, once the weights have loaded. Its `callbacks` must be the Trainer's last."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        start: Start,
        architecture: PretrainedConfig,
        steps: Mapping[str, BaseSteps],
        samples: Samples | None,
    ):
        self._config, self._folder, self._start, self._steps = config, folder, start, steps
        self._best = Best(start, config.early_stopping) if config.keeps_best else None
        dtype = export_dtype(config.export or ExportConfig(), config.model, architecture)
        stop_token_ids = steps["train_loader"].dataset.account.stop_token_ids
        self.checkpoints = Checkpoints(config, folder, start, dtype, stop_token_ids, self._best)
        self._export = self._build_export(dtype, stop_token_ids)
        # Samples come after the last weights are saved, and before the best ones replace them.
        last = [samples, self._export] if self._best else [self._export, samples]
        self.callbacks: list[composer.Callback] = [each for each in (self._best, self.checkpoints, *last) if each]

    @property
    def is_out_of_patience(self) -> bool:
        return self._best is not None and self._best.is_out_of_patience

    def start(self, setup: Mapping[str, Any]) -> None:
        """`setup` is what `starts.jsonl` shall say of this start."""
        with ranks.together():
            if ranks.rank() == 0:
                self._folder.start(self._config, self._start.identity, self._start.metrics)
                now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
                when = {"step": self._start.step, "time": now, "world_size": ranks.world_size()}
                self._folder.add_start({**when, **setup, "data": self._data_lines()})

    def export_before_evaluating(self, trainer: composer.Trainer) -> None:
        if self._export is not None:
            self._export.eval_before_all(trainer.state, trainer.logger)

    def end_without_training(self, trainer: composer.Trainer) -> None:
        for callback in self.callbacks:
            callback.fit_end(trainer.state, trainer.logger)

    def finish(self, step: int, total_steps: int, has_tokenizer: bool) -> None:
        best = self._best.step if self._best else None
        with ranks.together():
            if ranks.rank() == 0:
                self._folder.finish(self._start.identity, stopped_early=step < total_steps, best_step=best)
        if step < total_steps and (stopping := self._config.early_stopping):
            gain = f"loss lower by more than {stopping.min_delta:g}" if stopping.min_delta else "lower loss"
            say(f"Stopped early after step {step}: {stopping.patience} evaluation(s) in a row brought no {gain}.")
        if self._best and best:
            say(f"The best eval loss is {self._best.losses[best]:.4f}, of {self._folder.checkpoints}/ba{best}")
        say(f"Done. The result is in {result_of(self._config, self._folder)}")
        folder = shlex.quote(str(self._folder))
        if has_tokenizer and self._config.export:
            say(f"  Try it:      llmft generate {folder} 'your prompt'")
        say(f"  See the run: llmft report {folder}")

    def _build_export(self, dtype: torch.dtype, stop_token_ids: set[int]) -> Export | None:
        if (export := self._config.export) is None:
            return None
        keeps_masters = export.dtype == "auto" and not export.merge_adapter
        dtype = torch.float32 if keeps_masters else dtype
        card = ModelCard(self._start.identity, describe_origin(self._config))
        settings = self._folder.export, dtype, stop_token_ids, export.merge_adapter, card
        return Export(*settings) if self._best is None else ExportBest(self._best, self._folder.checkpoints, *settings)

    def _data_lines(self) -> list[str]:
        return [line for key, steps in self._steps.items() for line in summary(key, steps.dataset).splitlines()]


def result_of(config: Config, folder: RunFolder) -> str:
    return str(folder.export) if config.export else f"{folder}/metrics.jsonl"
