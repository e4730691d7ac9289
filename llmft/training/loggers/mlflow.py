"""Composer's MLflow logger, with one run over all of a run's jobs."""

import logging
import math
import os
import uuid
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote, urlsplit

from composer import Logger, State
from composer.loggers import MLFlowLogger

from llmft.config.dump import flattened
from llmft.parallel import ranks
from llmft.runtime import redacted, say
from llmft.training.loggers.tracker import Place, Tracker, numbers_of

_ENVIRONMENT = {
    # A folder is the one kind of local store that is safe on a shared file system.
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_TAG = "llmft_run"
_RESULTS = ("loss", "lr", "eval_loss")
# What another number of ranks may change by rounding.
_SAME_WITHIN = 1e-4
_FIX = "check tracking_uri, the login and experiment_name"


class MLflow(Tracker, MLFlowLogger):
    name = "mlflow"
    refused: ClassVar[dict[str, str]] = {
        "flush_interval": "Composer does not use it, but logging_buffer_seconds",
        "model_registry_prefix": "llmft registers no model",
        "model_registry_uri": "llmft registers no model",
    }

    def __init__(self, place: Place, **arguments: Any):
        for variable, value in _ENVIRONMENT.items():
            os.environ.setdefault(variable, value)
        import mlflow

        self._place = place
        self._held: dict[str, dict[int, float]] = {}
        self._parameters: dict[str, str] = {}
        self._status: str | None = None
        self._run: str | None = None
        self._earlier_run: str | None = None
        self.run_id = place.run_ids.get(self.name) or uuid.uuid4().hex
        for handler in logging.getLogger("mlflow").handlers:
            handler.addFilter(self._hide_secrets)
        with self.starting(_FIX):
            uri = self._tracking_uri(arguments.pop("tracking_uri", None))
            defaults: dict[str, Any] = {
                "experiment_name": os.environ.get("MLFLOW_EXPERIMENT_NAME", "llmft"),
                "log_duplicated_metric_every_n_steps": 0,
                "log_system_metrics": False,
                "synchronous": urlsplit(uri).scheme in ("file", "sqlite"),
            }
            arguments["tags"] = {name: str(tag) for name, tag in dict(arguments.get("tags", {})).items()}
            arguments["tags"] = redacted(arguments["tags"]) | {_TAG: self.run_id}
            super().__init__(**defaults | arguments, tracking_uri=uri)
            if ranks.rank() == 0 and self.name in place.run_ids:
                found: Any = mlflow.search_runs(
                    [os.environ["MLFLOW_EXPERIMENT_ID"]] if "MLFLOW_EXPERIMENT_ID" in os.environ else None,
                    f"tags.{_TAG} = '{self.run_id}'",
                    output_format="list",
                    experiment_names=None if "MLFLOW_EXPERIMENT_ID" in os.environ else [str(self.experiment_name)],
                )
                self._earlier_run = found[0].info.run_id if found else None

    def lacks_history(self) -> bool:
        # A killed job may have lost its last seconds, and what the store holds is left out anyway.
        return True

    def note_early_end(self, is_failure: bool) -> None:
        self._status = "FAILED" if is_failure else "KILLED"

    def init(self, state: State, logger: Logger) -> None:
        import mlflow

        if self._earlier_run is not None:
            os.environ.setdefault("MLFLOW_RUN_ID", self._earlier_run)
        with self.starting(_FIX):
            super().init(state, logger)
            if (run := mlflow.active_run()) is None:
                return
            self._run, self._parameters, client = run.info.run_id, dict(run.data.params), mlflow.MlflowClient()
            for name in run.data.metrics:
                points = client.get_metric_history(run.info.run_id, name)
                self._held[name] = {point.step: point.value for point in sorted(points, key=lambda p: p.timestamp)}
        os.environ.pop("MLFLOW_RUN_ID", None)
        say(f"MLflow: run {self._run} in {self.tracking_uri}")

    def log_hyperparameters(self, hyperparameters: dict[str, Any]) -> None:
        """MLflow refuses to change a parameter, so a later job's other value becomes a tag."""
        import mlflow

        if self._run is None:
            return
        texts = {_valid_name(name): str(value) for name, value in flattened(hyperparameters)}
        known = {name: text for name, text in texts.items() if name in self._parameters}
        super().log_hyperparameters({name: text for name, text in texts.items() if name not in known})
        self._parameters = texts | self._parameters
        tags = mlflow.get_run(self._run).data.tags if known else {}
        for name, text in known.items():
            if text != tags.get(f"now.{name}", self._parameters[name]):
                mlflow.set_tag(f"now.{name}", text)

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        """MLflow cannot forget a point, so a replayed step is sent only if its result differs."""
        if self._run is None:
            return
        numbers = {_valid_name(name): value for name, value in numbers_of(metrics).items()}
        points = {name: self._held.get(self.rename(name), {}).get(step or 0) for name in numbers}
        held = {name: point for name, point in points.items() if point is not None}
        same = {name for name in held if math.isclose(numbers[name], held[name], rel_tol=_SAME_WITHIN)}
        # Its speed differs each time.
        is_replay = (results := numbers.keys() & _RESULTS) and results <= same
        if new := {name: numbers[name] for name in numbers if name not in (held if is_replay else same)}:
            super().log_metrics(new, step)

    def post_close(self) -> None:
        import mlflow

        if self._run is not None:
            super().post_close()
            # Composer's ends by marking every run as finished.
            if self._status is not None:
                mlflow.MlflowClient().set_terminated(self._run, self._status)

    def _tracking_uri(self, named: Any) -> str:
        uri = named or os.environ.get("MLFLOW_TRACKING_URI") or ("DATABRICKS_TOKEN" in os.environ and "databricks")
        if not uri:
            return self.local_folder(self._place, "tracking_uri").as_uri()
        parts = urlsplit(uri)
        if parts.scheme in ("http", "https") and parts.username and parts.password:
            # Out of the address, which MLflow quotes in its errors and stores with the run.
            os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(parts.username)
            os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(parts.password)
            return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        return uri if parts.scheme or uri == "databricks" else Path(uri).expanduser().absolute().as_uri()

    def _hide_secrets(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = redacted(record.getMessage()), None
        return True


def _valid_name(name: str) -> str:
    return "".join(letter if letter.isalnum() or letter in "_-. /" else "_" for letter in name)
