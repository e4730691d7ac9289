"""The figure that `keep_best` and `early_stopping` watch, and whether it should rise or fall."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llmft.config.convert import checked
from llmft.config.schema import Config
from llmft.config.types import Text
from llmft.runtime import ConfigError, listed

_FALLING = ("loss", "perplexity", "objective", "kl", "clipped_completions")
_RISING = ("token_accuracy", "accuracy", "f1", "reward", "reward_accuracy", "reward_margin", "logp_chosen")


@dataclass(frozen=True)
class Monitor:
    section: str
    """The set's or the task's key."""
    label: str | None
    metric: str
    rises: bool

    def __str__(self) -> str:
        return "/".join(filter(None, [self.label, self.metric])).replace("eval_loss", "eval loss")

    def is_about(self, record: Mapping[str, Any]) -> bool:
        return is_evaluation(record) and record.get("eval_set") == self.label

    def cost(self, value: float | None) -> float:
        return math.nan if value is None else -value if self.rises else value


def is_evaluation(record: Mapping[str, Any]) -> bool:
    return "eval_loss" in record or "eval_set" in record


def scorer_names(paths: Sequence[str], key: str) -> list[str]:
    names = [re.split("[.:]", path)[-1] for path in paths]
    if not names:
        raise ConfigError(f"{key}: missing; name a scorer, such as [exact_match] or [my_module:my_function].")
    for name in (name for name in names if names.count(name) > 1 or name in ("set", "loss", "std")):
        raise ConfigError(f"{key}: two metrics would be named after {name}; remove one, or rename the function.")
    return names


def monitor_of(config: Config) -> Monitor:
    """The config must have something to evaluate on."""
    labels, tasks = config.evaluations(), config.tasks()
    direction, _, name = (config.monitor or "").rpartition(":")
    label, _, metric = name.rpartition("/")
    if direction not in ("", "min", "max"):
        raise ConfigError("monitor: only min: or max: may stand before it; write one such as gsm8k/eval_final_number.")
    scoring = [key for key in tasks if metric.removeprefix("eval_") in scorer_names(tasks[key].scorers, key)]
    if (section := next((key for key in [*scoring, *labels] if label in ("", labels[key])), None)) is None:
        known = f"use {listed(filter(None, labels.values()))}" if any(labels.values()) else "leave the label out"
        raise ConfigError(f"monitor: no set or task is labelled {label}; {known}.")
    if section in tasks:
        rising, falling = scorer_names(tasks[section].scorers, f"{section}.scorers"), []
    else:
        rewards = config.objective.arguments.get("rewards") if config.objective.name == "grpo" else None
        paths = checked(rewards, list[Text] | Text | None, "objective.rewards")
        own = scorer_names([paths] if isinstance(paths, str) else paths, "objective.rewards") if paths else []
        rising, falling = [*_RISING, *(f"reward_{each}" for each in own)], list(_FALLING)
        metric = metric or ("reward" if rewards else "loss")
    metric = (metric or rising[0]).removeprefix("eval_")
    if metric not in rising + falling and (section in tasks or not direction):
        fix = "" if section in tasks else ", or put min: or max: before a metric of your own"
        choices = listed((f"eval_{each}" for each in falling + rising), limit=20)
        raise ConfigError(
            f"monitor: {labels[section] or section} is not known to have eval_{metric}; use {choices}{fix}."
        )
    return Monitor(section, labels[section], f"eval_{metric}", direction == "max" if direction else metric in rising)
