"""Saves checkpoints at intervals, at the end and on a signal, and restores what one holds beside the weights."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, cast

import torch
from composer import Callback, Logger, State

from llmft.checkpoint import training_state, tree
from llmft.checkpoint.save import Contents, Saver
from llmft.config import SavingConfig
from llmft.config.schema import Config
from llmft.data.steps.dealing import BaseSteps
from llmft.export.base_model import describe_base
from llmft.export.model_card import describe_origin
from llmft.export.model_files import ModelFiles
from llmft.model.lora.adapter import adapter_of
from llmft.objectives.language_model import LanguageModel
from llmft.parallel import ranks
from llmft.run.folder import RunFolder
from llmft.run.start import Start
from llmft.runtime import RunError, compat, say, signals
from llmft.sharding.tensors import are_finite
from llmft.storage.folders import writing_scratch
from llmft.training.callbacks.best import Best
from llmft.training.callbacks.intervals import Interval, is_last_step, is_within_epoch


class _Need(enum.IntEnum):
    """What a rank asks for between steps. The highest holds for all."""

    NOTHING, SAVE, STOP, FAIL = range(4)


class Checkpoints(Callback):
    """Signals reach it within `stop_between_steps`."""

    def __init__(
        self,
        config: SavingConfig,
        folder: RunFolder,
        start: Start,
        export_dtype: torch.dtype,
        model_files: ModelFiles | None,
        steps: BaseSteps | None = None,
        best: Best | None = None,
    ):
        self._config = config
        self._folder = folder
        self._start = start
        self._export_dtype = export_dtype
        self._model_files = model_files
        """Only rank 0 has them."""
        self._steps = steps
        self._best = best
        self._interval = None if config.save_interval == "never" else Interval(config.save_interval, start.clock(steps))
        is_in_files = isinstance(config, Config) and config.fsdp_config.offload == "nvme"
        self._saver = Saver(folder, config.save_num_checkpoints_to_keep, start.damaged, may_stage=not is_in_files)
        self._saved_step = self._handled_step = start.step
        self._edits, self._evaluated_step = 0, -1

    def after_load(self, state: State, logger: Logger) -> None:
        self._optimizer = training_state.OptimizerState(state.optimizers[0], state.model)
        if (checkpoint := self._start.state) is not None:
            state.timestamp = self._start.clock(self._steps)
            with ranks.together():
                self._optimizer.load(checkpoint)
                training_state.load_objects(checkpoint, _stateful_objects(state), state.model)
        if self._start.weights is not None:
            self._start.weights.storage.forget_copies()

    def fit_start(self, state: State, logger: Logger) -> None:
        with ranks.together(), writing_scratch():
            # An adapter's checkpoint needs its base anyway.
            if self._interval is not None and self._model_files is not None and adapter_of(state.model) is None:
                self._model_files.stand_alone()

    def eval_before_all(self, state: State, logger: Logger) -> None:
        self._evaluated_step = state.timestamp.batch.value
        # Before, because an evaluation may fail, and some models rescale their weights for one until the next step.
        if is_last_step(state):
            self._save(state, background=False, owes_evaluation=True)
        self._after_step(state, owes_evaluation=True)
        if self._best is not None:
            self._save(state, background=True, owes_evaluation=True)

    def eval_batch_start(self, state: State, logger: Logger) -> None:
        # An evaluation can take longer than a signal leaves.
        should_stop = ranks.largest(bool(signals.stop_requests), within_step=True)
        if should_stop and not ranks.largest(self._would_save_other_weights(state)):
            self._stop(state, owes_evaluation=True)

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if is_within_epoch(state):
            self._after_step(state, owes_evaluation=False)

    def epoch_checkpoint(self, state: State, logger: Logger) -> None:
        self._after_step(state, owes_evaluation=False)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._save(state, background=False)
        # The last evaluation may have put an end to the reason for keeping an old checkpoint.
        if self._best is not None and ranks.rank() == 0:
            self._saver.prune(self._saved_step, self._best.step)

    def save_before_failing(self, state: State) -> None:
        """Every rank must call this, between steps."""
        if not ranks.largest(self._would_save_other_weights(state)):
            self._save(state, background=False, owes_evaluation=self._evaluated_step == state.timestamp.batch.value)

    @contextlib.contextmanager
    def finishing_its_save(self) -> Iterator[None]:
        """If training fails within this, a checkpoint that is on its way is still committed."""
        try:
            yield
        except Exception:
            with contextlib.suppress(Exception):
                self._saver.wait()
            raise

    def _after_step(self, state: State, owes_evaluation: bool) -> None:
        """Acts at the first of a step's events that calls it."""
        if self._handled_step == state.timestamp.batch.value:
            return
        self._handled_step, self._edits = state.timestamp.batch.value, _count_edits(state)
        need = ranks.largest(self._need(state))
        if need == _Need.FAIL:
            self._saver.wait()
        elif is_last_step(state):
            # The end saves anyway, and is no further off than a stop.
            return
        elif need == _Need.STOP:
            self._stop(state, owes_evaluation)
        elif need == _Need.SAVE:
            self._save(state, background=True, owes_evaluation=owes_evaluation)
        elif self._interval is not None and state.timestamp.batch == self._start.step + 1:
            # The optimizer has its state now. What cannot be saved shall fail here, and not hours later.
            tensors = self._contents(state, owes_evaluation).tensors
            if self._interval.passes_within(state):
                self._saver.prepare(tensors)

    def _would_save_other_weights(self, state: State) -> bool:
        return state.timestamp.batch != self._saved_step and _count_edits(state) != self._edits

    def _need(self, state: State) -> _Need:
        if self._saver.has_failed():
            return _Need.FAIL
        if signals.stop_requests:
            return _Need.STOP
        is_due = self._interval is not None and self._interval.has_passed(state.timestamp)
        # One rank's clock decides a wall time.
        return _Need.SAVE if is_due and ranks.rank() == 0 else _Need.NOTHING

    def _stop(self, state: State, owes_evaluation: bool) -> None:
        self._save(state, background=False, owes_evaluation=owes_evaluation)
        step = state.timestamp.batch.value
        if self._interval is None:
            say(f"Stopped after step {step}. Nothing is saved, because save_interval is never.")
        else:
            say(f"Stopped after step {step}. The same command continues from there.")
        signals.stop_requests.times.clear()
        raise signals.Stopped

    def _save(self, state: State, background: bool, owes_evaluation: bool = False) -> None:
        step = state.timestamp.batch.value
        if not background or step != self._saved_step:
            self._saver.wait()
        if self._interval is None or step == self._saved_step:
            return
        contents = self._contents(state, owes_evaluation)
        trained = [
            *(weight for weight in state.model.parameters() if weight.requires_grad),
            *(tensor for name, tensor in contents.tensors.items() if name.startswith("optimizer.")),
        ]
        if ranks.largest(not are_finite(trained)):
            raise RunError(
                f"step {step}: the update has made a weight or the optimizer's state infinite or NaN, so it is not "
                "saved; lower optimizer.lr."
            )
        self._saver.save(contents, background)
        self._saved_step = step
        if self._best is not None:
            self._best.saved_steps.add(step)

    def _contents(self, state: State, owes_evaluation: bool) -> Contents:
        tensors: tree.Tensors = {}
        with ranks.together():
            values = {
                "versions": compat.VERSIONS,
                "identity": self._start.identity,
                "origin": describe_origin(self._config) if isinstance(self._config, Config) else None,
                "clock": tree.split(state.timestamp.state_dict(), "clock", tensors),
                "owes_evaluation": owes_evaluation,
                "export_dtype": str(self._export_dtype).removeprefix("torch."),
                "compute_dtype": str(cast(LanguageModel, state.model).paths.compute_dtype).removeprefix("torch."),
                "follows_source": True,
                "compares_after": self._start.compares_after,
                "first_weights": self._start.first_weights,
                "last_examples": self._steps and self._steps.checksum(state.timestamp.batch.value - 1),
                "kind": cast(LanguageModel, state.model).kind.name,
                "weights": training_state.capture_weights(state.model, tensors),
                "objects": training_state.capture_objects(_stateful_objects(state), tensors),
            }
        if (adapter := adapter_of(state.model)) is not None and isinstance(self._config, Config):
            values["base"] = describe_base(self._config, adapter)
        values["optimizer"] = self._optimizer.capture(tensors)
        metrics = self._folder.metrics() if ranks.rank() == 0 else b""
        best_step = None if self._best is None else self._best.step
        folder = self._model_files.folder if self._model_files else None
        return Contents(state.timestamp.batch.value, tensors, values, metrics, folder, best_step)


def _stateful_objects(state: State) -> dict[str, Any]:
    return training_state.named_by_class([*state.algorithms, *state.callbacks])


def _count_edits(state: State) -> int:
    return compat.count_edits(weight for group in state.optimizers[0].param_groups for weight in group["params"])
