"""Builds the learning-rate schedule that a config names, from Composer's schedulers."""

from collections.abc import Callable

from composer import optim

from llmft.config.components import instantiate, resolve
from llmft.config.duration import Duration
from llmft.config.types import Component
from llmft.errors import ConfigError

_SCHEDULERS = {
    "constant": optim.ConstantScheduler,
    "constant_with_warmup": optim.ConstantWithWarmupScheduler,
    "cosine_with_warmup": optim.CosineAnnealingWithWarmupScheduler,
    "linear_decay_with_warmup": optim.LinearWithWarmupScheduler,
}


def build_schedule(
    config: Component, total_steps: int, count_steps: Callable[[Duration], int]
) -> optim.ComposerScheduler:
    """Times are converted to batches, so that any unit goes with any `max_duration`."""
    arguments = dict(config.arguments)
    if config.name in _SCHEDULERS and config.name.endswith("_with_warmup"):
        arguments.setdefault("t_warmup", "0ba")
    for name in sorted(arguments.keys() & {"t_warmup", "t_max"}):
        duration = Duration.parse("0ba" if arguments[name] == 0 else arguments[name])
        if duration is None:
            raise ConfigError(
                f"scheduler.{name}: {arguments[name]!r} is not valid; use a duration such as 100ba or 0.03dur."
            )
        steps = int(duration.amount * total_steps) if duration.unit == "dur" else count_steps(duration)
        if name == "t_max" and steps < total_steps:
            raise ConfigError(
                f"scheduler.t_max: {steps} steps end before the run's {total_steps}; raise it or remove it."
            )
        arguments[name] = f"{steps}ba"
    for name in sorted(arguments.keys() & {"alpha", "alpha_i", "alpha_f"}):
        if type(arguments[name]) not in (int, float):
            raise ConfigError(
                f"scheduler.{name}: {arguments[name]!r} is not valid; use a number, as a fraction of optimizer.lr."
            )
    return instantiate(resolve(config.name, "scheduler.name", _SCHEDULERS), "scheduler", arguments)
