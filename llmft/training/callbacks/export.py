"""Exports the model when training ends."""

from collections.abc import Callable

from composer import Callback, Logger, State

from llmft.checkpoint.load import Checkpoint
from llmft.checkpoint.manifest import DamagedCheckpoint
from llmft.checkpoint.training_state import load_weights
from llmft.runtime import RunError
from llmft.storage.folders import Storage
from llmft.training.callbacks.best import Best
from llmft.training.callbacks.intervals import is_last_step


class Export(Callback):
    """`export` takes the step that the model's weights are of."""

    def __init__(self, export: Callable[[int], None]):
        self._write = export
        self._exported_step: int | None = None

    def eval_before_all(self, state: State, logger: Logger) -> None:
        # Before the last evaluation: that may fail, and some models rescale their weights in eval mode.
        if is_last_step(state):
            self.fit_end(state, logger)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._export(state.timestamp.batch.value)

    def _export(self, step: int) -> None:
        if self._exported_step != step:
            self._exported_step = step
            self._write(step)


class ExportBest(Export):
    """Leaves the best checkpoint's weights in the model."""

    def __init__(self, export: Callable[[int], None], best: Best, checkpoints: Storage):
        super().__init__(export)
        self._best, self._checkpoints = best, checkpoints

    def eval_before_all(self, state: State, logger: Logger) -> None:
        """Which is the best is known only after the last evaluation."""

    def fit_end(self, state: State, logger: Logger) -> None:
        if self._best.step is not None:
            storage = self._checkpoints / f"ba{self._best.step}"
            try:
                load_weights(Checkpoint(storage), state.model)
            except DamagedCheckpoint as damage:
                raise RunError(
                    f"keep_best: {damage}; restore it, or delete it to export the next best, and run the same "
                    "command again."
                ) from None
            storage.forget_copies()
        self._export(self._best.step or state.timestamp.batch.value)
