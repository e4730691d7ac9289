"""Composer's evaluators for a config's evaluation sets and tasks."""

from collections.abc import Callable, Mapping

from composer import DataSpec, Evaluator, Timestamp

from llmft.config import Config
from llmft.training.callbacks.intervals import EvaluationSchedule, Interval
from llmft.training.trainer import TaskEvaluator


def build_evaluators(
    config: Config, clock: Timestamp, tasks: Mapping[str, Callable[[int], None]], rows_of: Callable[[str], DataSpec]
) -> list[Evaluator]:
    """Each of the `tasks` takes the step. `clock` is where the run starts."""

    def evaluator(key: str) -> Evaluator:
        when = EvaluationSchedule(Interval(config.eval_interval, clock))
        if key in tasks:
            return TaskEvaluator(key, when, tasks[key])
        return Evaluator(label=_label(key), dataloader=rows_of(key), eval_interval=when, device_eval_microbatch_size=1)

    return list(map(evaluator, config.evaluations()))


def labels_of(config: Config) -> dict[str, str | None]:
    """Each one's label in the config, by the one that Composer knows it by."""
    return {_label(key): own for key, own in config.evaluations().items()}


def _label(key: str) -> str:
    return key.replace("eval_loader", "eval").replace("[", "/").removesuffix("]")
