"""Builds the optimizer that a config names."""

from collections.abc import Iterable

import torch
from composer.optim import DecoupledAdamW

from llmft.config.components import instantiate, resolve
from llmft.config.types import Component
from llmft.errors import ConfigError

_OPTIMIZERS = {"adamw": torch.optim.AdamW, "decoupled_adamw": DecoupledAdamW, "sgd": torch.optim.SGD}


def build_optimizer(config: Component, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    if config.name == "adamw_8bit":
        raise ConfigError("optimizer.name: adamw_8bit is not supported yet; use adamw.")
    for name in ("lr", "weight_decay", "eps"):
        if type(config.arguments.get(name, 0)) not in (int, float):
            raise ConfigError(
                f"optimizer.{name}: {config.arguments[name]!r} is not valid; use a number such as 2.0e-5."
            )
    arguments = {
        name: tuple(map(float, value)) if name == "betas" and _is_numbers(value) else value
        for name, value in config.arguments.items()
    }
    if config.name == "adamw" and not arguments.get("foreach"):
        arguments.setdefault("fused", True)
    return instantiate(resolve(config.name, "optimizer.name", _OPTIMIZERS), "optimizer", arguments, list(parameters))


def check_optimizer(config: Component) -> None:
    """Raise now what `build_optimizer` would raise only after the model has loaded."""
    build_optimizer(config, [torch.nn.Parameter(torch.zeros(2, 2))])


def _is_numbers(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float) for item in value)
