"""Composer's Weights & Biases logger, with one run over all of a run's jobs."""

import inspect
import os
import uuid
import warnings
from typing import Any, ClassVar

from composer import Logger, State
from composer.loggers import WandBLogger

from llmft.parallel import ranks
from llmft.runtime import ConfigError, say
from llmft.training.loggers.tracker import Place, Tracker

# W&B would record the command line and the console, where an override or a traceback may hold a secret.
_SETTINGS = {"x_disable_meta": True, "console": "off", "silent": True}
_FIX = "check its keys, and run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline"


class WandB(Tracker, WandBLogger):
    name = "wandb"
    refused: ClassVar[dict[str, str]] = {"log_artifacts": "llmft sends no files to a logger"}

    def __init__(self, place: Place, **arguments: Any):
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._place = place
        self._shift: int | None = None
        options = arguments.pop("init_kwargs", {})
        if not isinstance(options, dict) or not isinstance(options.get("settings", {}), dict):
            raise ConfigError("loggers.wandb.init_kwargs: the value is not valid; use a section, also for settings.")
        self.run_id = str(
            options.get("id") or os.environ.get("WANDB_RUN_ID") or place.run_ids.get(self.name) or uuid.uuid4().hex[:16]
        )
        defaults = {name: value for name, value in _SETTINGS.items() if f"WANDB_{name.upper()}" not in os.environ}
        options = options | {"id": self.run_id, "settings": defaults | options.get("settings", {})}
        if place.folder is not None and "WANDB_DIR" not in os.environ:
            options.setdefault("dir", str(place.folder.absolute()))
        if ranks.rank() == 0:
            with self.starting(_FIX):
                if _logs_in(options):
                    options.setdefault("resume", "allow")
        super().__init__(**arguments, init_kwargs=options)

    def lacks_history(self) -> bool:
        return self._place.run_ids.get(self.name) != self.run_id

    def note_early_end(self, is_failure: bool) -> None:
        import wandb

        # Composer would take the stop for a crash.
        if wandb.run is not None and not is_failure:
            wandb.finish(0)

    def init(self, state: State, logger: Logger) -> None:
        import wandb

        with self.starting(_FIX), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*get_url")
            super().init(state, logger)
        if wandb.run is not None:
            wandb.run.define_metric("*", step_metric="step")
            say(f"W&B: {self.run_url or f'offline, in {os.path.dirname(wandb.run.dir)}'}")

    def log_hyperparameters(self, hyperparameters: dict[str, Any]) -> None:
        import wandb

        if wandb.run is not None:
            wandb.run.config.update(hyperparameters, allow_val_change=True)

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        import wandb

        if wandb.run is None or step is None:
            return
        if self._shift is None:
            # W&B drops a row whose number it has had. Replayed steps get later rows, and the charts go by `step`.
            self._shift = max(0, wandb.run.starting_step - step)
        super().log_metrics(metrics | {"step": step}, step + self._shift)


def _logs_in(options: dict[str, Any]) -> bool:
    """False if the run is offline. A wrong argument or a missing key fails here, before the weights load."""
    import wandb

    inspect.signature(wandb.init).bind(**options)
    own = wandb.Settings(**options["settings"])
    mode = options.get("mode") or options["settings"].get("mode") or wandb.setup().settings.mode
    if mode in ("offline", "dryrun", "disabled"):
        return False
    return bool(own.api_key) or "base_url" in options["settings"] or wandb.login()
