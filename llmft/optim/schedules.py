"""Builds the learning-rate schedule that a config names, from Composer's schedulers."""

from collections.abc import Callable
from typing import Annotated

from composer import Time, TimeUnit, optim

from llmft.config import checked
from llmft.config.components import instantiate, resolve
from llmft.config.types import Component, Margin, Rule
from llmft.config.units import Duration
from llmft.runtime import ConfigError

_SCHEDULERS = {
    "constant": optim.ConstantScheduler,
    "constant_with_warmup": optim.ConstantWithWarmupScheduler,
    "cosine_with_warmup": optim.CosineAnnealingWithWarmupScheduler,
    "linear_decay_with_warmup": optim.LinearWithWarmupScheduler,
}


def _is_a_time(text: str, may_be_zero: bool = False) -> bool:
    try:
        time = Time.from_timestring(text)
    except (TypeError, ValueError):
        return False
    return time.unit != TimeUnit.SECOND and (time.value > 0 or may_be_zero)


_Period = Annotated[str, Rule("a duration above 0, such as 100ba", _is_a_time)]
_Milestone = Annotated[str, Rule("a duration such as 100ba", lambda text: _is_a_time(text, may_be_zero=True))]
# Composer's other schedulers read these only at the first step.
_OTHER_TIMES = {"step_size": _Period, "t_0": _Period, "decay_period": _Period, "milestones": list[_Milestone]}


def require_warmup_to_end(config: Component, total_steps: int, count_steps: Callable[[Duration], int]) -> None:
    if (warmup := Duration.parse(config.arguments.get("t_warmup"))) is None:
        return
    if (steps := _steps(warmup, total_steps, count_steps)) > total_steps:
        raise ConfigError(
            f"scheduler.t_warmup: it takes {steps:,} steps and the run has {total_steps:,}, so the rate would never "
            "reach optimizer.lr; lower it, or give it as a share of the run, such as 0.03dur."
        )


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
        steps = _steps(duration, total_steps, count_steps)
        if name == "t_max" and steps < total_steps:
            raise ConfigError(
                f"scheduler.t_max: {steps} steps end before the run's {total_steps}; raise it or remove it."
            )
        arguments[name] = f"{steps}ba"
    for name in sorted(arguments.keys() & {"alpha", "alpha_i", "alpha_f"}):
        checked(arguments[name], Margin, f"scheduler.{name}")
    if config.name.startswith("composer."):
        for name in filter(arguments.__contains__, _OTHER_TIMES):
            checked(arguments[name], _OTHER_TIMES[name], f"scheduler.{name}")
    return instantiate(resolve(config.name, "scheduler.name", _SCHEDULERS), "scheduler", arguments)


def _steps(duration: Duration, total_steps: int, count_steps: Callable[[Duration], int]) -> int:
    return int(duration.amount * total_steps) if duration.unit == "dur" else count_steps(duration)
