"""Builds a config's algorithms, callbacks and loggers, and refuses those of Composer's that would not be right here."""

import importlib.util
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import composer
import composer.algorithms
import composer.callbacks
import torch
from composer.loggers import LoggerDestination, MLFlowLogger, TensorboardLogger, WandBLogger

from llmft.config import Config, checked
from llmft.config.components import check_arguments, instantiate, resolve
from llmft.config.types import Count, Natural
from llmft.runtime import ConfigError, listed, say
from llmft.training.algorithms.gradient_clipping import GradientClipping
from llmft.training.loggers.mlflow import MLflow
from llmft.training.loggers.tensorboard import TensorBoard
from llmft.training.loggers.tracker import Place, Tracker
from llmft.training.loggers.wandb import WandB

_ALGORITHMS: dict[str, type] = {"gradient_clipping": GradientClipping}
_MONITORS: dict[str, type] = {
    "lr_monitor": composer.callbacks.LRMonitor,
    "runtime_estimator": composer.callbacks.RuntimeEstimator,
    "speed_monitor": composer.callbacks.SpeedMonitor,
    "system_metrics_monitor": composer.callbacks.SystemMetricsMonitor,
}
_LOGGERS: dict[str, type] = {"mlflow": MLFlowLogger, "tensorboard": TensorboardLogger, "wandb": WandBLogger}
_TRACKERS: dict[type, type[Tracker]] = {MLFlowLogger: MLflow, TensorboardLogger: TensorBoard, WandBLogger: WandB}
_SECTIONS: dict[str, tuple[dict[str, type], type]] = {
    "algorithms": (_ALGORITHMS, composer.Algorithm),
    "callbacks": (_MONITORS, composer.Callback),
    "loggers": (_LOGGERS, LoggerDestination),
}

_UNTESTED = "has not been tested on packed batches and sharded weights; remove it"
_ONLY_CUDA = "reads CUDA's allocator, and has not been tested with llmft's own use of that; remove it"
_OWN_CHECKPOINTS = "works on Composer's checkpoints, and llmft has its own; use save_interval or load_path"
_WHOLE_WEIGHTS = "keeps a copy of the weights that neither the shards' checkpoints nor the export would hold; remove it"
_REASONS = {
    "CheckpointSaver": _OWN_CHECKPOINTS,
    "EMA": _WHOLE_WEIGHTS,
    "EarlyStopper": "would leave a run that a restart trains on; use early_stopping",
    "FreeOutputs": "has no logits to free, since llmft keeps none; remove it",
    "Generate": "generates outside FSDP's hooks; use samples",
    "GradientClipping": "would clip beside llmft's own; name gradient_clipping",
    "LabelSmoothing": "needs all logits, which llmft never holds; override token_losses in a model of your own",
    "LoadCheckpoint": _OWN_CHECKPOINTS,
    "MemoryMonitor": _ONLY_CUDA,
    "MemorySnapshot": _ONLY_CUDA,
    "NaNMonitor": "would stop one rank alone, and llmft always stops all at a loss that is not finite; remove it",
    "OOMObserver": _ONLY_CUDA,
    "OptimizerMonitor": "reduces its norms as FSDP1 needs; remove it, since grad_norm is always logged",
    "SWA": _WHOLE_WEIGHTS,
    "SeqLengthWarmup": "cuts padded rows, and a batch here is a list of examples; remove it",
    "ThresholdStopper": "would leave a run that a restart trains on; use early_stopping",
}
# Composer would take any value, and fail in the middle of the run.
_TYPES = dict.fromkeys(["flush_interval", "window_size"], Count)
_TYPES |= dict.fromkeys(["log_duplicated_metric_every_n_steps", "skip_batches"], Natural)


def check_extensions(config: Config, own_too: bool = False) -> None:
    """What can be said before the data is read. Names of the user's own wait, since a recipe may build those itself."""
    for key, (built_ins, _) in _SECTIONS.items():
        for name, arguments in getattr(config, key).items():
            if own_too or name in built_ins or name.startswith("composer.") or _composers_class(name, key):
                _checked_class(name, key, arguments or {})


def build_algorithms(config: Config) -> list[composer.Algorithm]:
    algorithms = [instantiate(*entry) for entry in _entries(config, "algorithms")]
    if any(isinstance(algorithm, GradientClipping) for algorithm in algorithms):
        return algorithms
    return [*algorithms, GradientClipping(math.inf)]


def build_callbacks(config: Config) -> list[composer.Callback]:
    callbacks = []
    for found, key, arguments in _entries(config, "callbacks"):
        # Or it looks the GPU up for a figure that it cannot give.
        own = {"gpu_flops_available": 0} if found is composer.callbacks.SpeedMonitor else {}
        callbacks.append(instantiate(found, key, arguments | own))
    return callbacks


def build_loggers(place: Place) -> list[LoggerDestination]:
    entries = list(_entries(place.config, "loggers"))
    for found in _TRACKERS:
        if len(keys := [key for other, key, _ in entries if other is found]) > 1:
            raise ConfigError(f"{keys[1]}: it is the same logger as {keys[0]}; remove one.")
    return [
        instantiate(_TRACKERS[found], key, arguments, place)
        if found in _TRACKERS
        else instantiate(found, key, arguments)
        for found, key, arguments in entries
    ]


def announce_unheard(callbacks: Sequence[composer.Callback], loggers: Sequence[LoggerDestination]) -> None:
    names = [name for name, monitor in _MONITORS.items() if monitor in map(type, callbacks)]
    if names and not loggers:
        say(f"No logger hears {listed(names, 'and')}; add one, such as 'loggers={{tensorboard: {{}}}}'.")


def _entries(config: Config, key: str) -> Iterator[tuple[type, str, dict[str, Any]]]:
    for name, arguments in getattr(config, key).items():
        found, given = _checked_class(name, key, arguments or {}), arguments or {}
        yield found, f"{key}.{name}", _without_nulls(given) if _is_composers(found) else given


def _checked_class(name: str, key: str, arguments: Mapping[str, Any]) -> type:
    built_ins, base = _SECTIONS[key]
    found = (name not in built_ins and _composers_class(name, key)) or resolve(name, key, built_ins, base)
    if not _is_composers(found):
        return found
    if found in built_ins.values():
        _check_built_in(found, f"{key}.{name}", _without_nulls(arguments))
    elif key != "loggers":
        reason = "is a logger; move it to loggers" if issubclass(found, LoggerDestination) else None
        raise ConfigError(
            f"{key}.{name}: Composer's {found.__name__} {reason or _REASONS.get(found.__name__, _UNTESTED)}."
        )
    return found


def _composers_class(name: str, key: str) -> type | None:
    """By llm-foundry's name for it, which is the class's in snake case."""
    module = {"algorithms": composer.algorithms, "callbacks": composer.callbacks}.get(key)
    plain = {"generate_callback": "generate"}.get(name, name).replace("_", "")
    classes = inspect.getmembers(module, inspect.isclass) if module else []
    return next(
        (found for own, found in classes if own.lower() == plain and issubclass(found, _SECTIONS[key][1])), None
    )


def _check_built_in(found: type, key: str, arguments: Mapping[str, Any]) -> None:
    check_arguments(found, key, arguments)
    refused = {"gpu_flops_available": "llmft counts no FLOPs"}
    if tracker := _TRACKERS.get(found):
        if importlib.util.find_spec(tracker.name) is None:
            raise ConfigError(
                f"{key}: the package {tracker.name} is not installed; install llmft's extra, "
                f"as in pip install '/path/to/llmft[{tracker.name}]'."
            )
        refused = tracker.refused | {"rank_zero_only": "only rank 0 has the records"}
    parameters = inspect.signature(found).parameters
    for name, value in arguments.items():
        if name in refused and value != parameters[name].default:
            raise ConfigError(f"{key}.{name}: {refused[name]}; remove the key.")
        checked(value, _TYPES.get(name, Any), f"{key}.{name}")
    if found is composer.callbacks.SystemMetricsMonitor and _lacks_nvml():
        raise ConfigError(f"{key}: it reads a GPU through NVML; run pip install nvidia-ml-py.")


def _lacks_nvml() -> bool:
    return torch.cuda.is_available() and importlib.util.find_spec("pynvml") is None


def _is_composers(found: type) -> bool:
    return found.__module__.startswith("composer.")


def _without_nulls(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}
