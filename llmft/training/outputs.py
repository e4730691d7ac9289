"""What a run leaves in its folder beside the metrics, and its last words about that."""

import datetime
import functools
import shlex
from collections.abc import Mapping
from typing import Any

import composer
import torch
from transformers import PretrainedConfig

from llmft.config import Config
from llmft.config.monitor import monitor_of
from llmft.data.sets import summary_line
from llmft.data.steps.dealing import BaseSteps
from llmft.export.from_model import export_model
from llmft.export.model_card import ModelCard, describe_origin
from llmft.export.model_files import ModelFiles
from llmft.export.weights import Precision, Target
from llmft.model.loading.source_files import named_dtype
from llmft.model.lora.adapter import adapter_of
from llmft.objectives.language_model import LanguageModel
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.run.records import Record
from llmft.run.start import Start
from llmft.runtime import say
from llmft.storage.folders import writing_scratch
from llmft.training.callbacks.best import Best
from llmft.training.callbacks.checkpoints import Checkpoints
from llmft.training.callbacks.export import Export, ExportBest
from llmft.training.callbacks.samples import Samples
from llmft.training.order import in_order


class Outputs:
    """Every rank makes one, once the weights have loaded."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        start: Start,
        architecture: PretrainedConfig,
        model: LanguageModel,
        steps: Mapping[str, BaseSteps],
        samples: Samples | None,
    ):
        self._config, self._folder, self._start, self._steps = config, folder, start, steps
        self._best = Best(start, monitor_of(config), config.early_stopping) if config.keeps_best else None
        files, stop_token_ids = None, steps["train_loader"].dataset.summary.stop_token_ids
        with ranks.together(), writing_scratch():
            if ranks.rank() == 0 and (config.export is not None or config.save_interval != "never"):
                files = ModelFiles.of(model.model, model.kind, model.tokenizer, config.model, stop_token_ids)
        dtype = _export_dtype(config, architecture, files)
        self.checkpoints = Checkpoints(config, folder, start, dtype, files, steps["train_loader"], self._best)
        self._export = self._build_export(model, files, dtype)
        self.callbacks = in_order([self._best, self.checkpoints, self._export, samples])

    @property
    def is_out_of_patience(self) -> bool:
        return self._best is not None and self._best.is_out_of_patience

    def hear(self, record: Record) -> None:
        if self._best is not None:
            self._best.hear(record)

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

    def finish(self, step: int, total_steps: int, can_answer: bool) -> None:
        best = self._best.step if self._best else None
        with ranks.together():
            if ranks.rank() == 0:
                self._folder.finish(self._start.identity, stopped_early=step < total_steps, best_step=best)
        if step < total_steps and self._best and (stopping := self._config.early_stopping):
            name = self._best.monitor.metric.removeprefix("eval_")
            better = "higher" if self._best.monitor.rises else "lower"
            gain = f"{name} {better} by more than {stopping.min_delta:g}" if stopping.min_delta else f"{better} {name}"
            say(f"Stopped early after step {step}: {stopping.patience} evaluation(s) in a row brought no {gain}.")
        if self._best and best:
            figure = f"{self._best.monitor} is {self._best.values[best]:.4f}"
            say(f"The best {figure}, of {self._folder.checkpoints}/ba{best}")
        say(f"Done. The result is in {result_of(self._config, self._folder)}")
        folder = shlex.quote(str(self._folder))
        if can_answer and self._config.export:
            say(f"  Try it:      llmft generate {folder} 'your prompt'")
        say(f"  See the run: llmft report {folder}")

    def _build_export(self, model: LanguageModel, files: ModelFiles | None, dtype: torch.dtype) -> Export | None:
        if (settings := self._config.export) is None:
            return None
        card, has_adapter = (
            ModelCard(self._start.identity, describe_origin(self._config)),
            adapter_of(model) is not None,
        )

        def export(step: int) -> None:
            merges, computed_in = settings.merge_adapter, model.paths.compute_dtype
            precision = Precision.of_export(dtype, settings.dtype == "auto", computed_in, has_adapter, merges)
            add_card = functools.partial(card.write, kind=model.kind, step=step, is_adapter=not merges)
            export_model(model, Target(self._folder.export, files, precision, add_card), merges)

        return Export(export) if self._best is None else ExportBest(export, self._best, self._folder.checkpoints)

    def _data_lines(self) -> list[str]:
        return [line for key, steps in self._steps.items() for line in summary_line(key, steps.dataset).splitlines()]


def result_of(config: Config, folder: RunFolder) -> str:
    return str(folder.export) if config.export else f"{folder}/metrics.jsonl"


def _export_dtype(config: Config, architecture: PretrainedConfig, files: ModelFiles | None) -> torch.dtype:
    """Every rank must call this."""
    if config.export is not None and config.export.dtype != "auto":
        return named_dtype(config.export.dtype)
    stated = architecture.dtype if isinstance(architecture.dtype, torch.dtype) else torch.float32
    return ranks.from_rank_zero(files and files.source_dtype) or stated
