"""Builds the optimizer that a config names."""

import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from composer.optim import DecoupledAdamW

from llmft.config import checked
from llmft.config.components import instantiate, resolve
from llmft.config.optimizer import FROZEN, GROUPS, group_settings
from llmft.config.types import Component, Rule
from llmft.optim.adamw_8bit import AdamW8bit
from llmft.optim.lion import DecoupledLionW
from llmft.runtime import ConfigError, listed

_Betas = Annotated[list[float], Rule("two numbers, such as [0.9, 0.999]", lambda numbers: len(numbers) == 2)]
_OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adamw_8bit": AdamW8bit,
    "decoupled_adamw": DecoupledAdamW,
    "decoupled_lionw": DecoupledLionW,
    "sgd": torch.optim.SGD,
}


def build_optimizer(config: Component, groups: Sequence[list[torch.Tensor]]) -> torch.optim.Optimizer:
    """`groups` are as `weight_groups` gives them."""
    given = {name: value for name, value in config.arguments.items() if name not in (FROZEN, GROUPS)}
    arguments = _checked_settings(config, given, "optimizer")
    own = {
        (key := f"optimizer.{GROUPS}[{number}]"): _checked_settings(config, settings, key)
        for number, (_, settings) in enumerate(group_settings(config))
    }
    if config.name == "adamw" and not any(settings.get("foreach") for settings in (arguments, *own.values())):
        arguments.setdefault("fused", True)
    grouped = [{"params": weights, **settings} for weights, settings in zip(groups, [{}, *own.values()], strict=True)]
    factory = resolve(config.name, "optimizer.name", _OPTIMIZERS)
    optimizer = instantiate(factory, "optimizer", arguments, grouped if own else groups[0])
    for key, settings in own.items():
        if unknown := [name for name in settings if name not in optimizer.defaults]:
            raise ConfigError(
                f"{key}.{unknown[0]}: unknown key; the keys here are {listed(optimizer.defaults, 'and')}."
            )
        # An optimizer checks only its defaults.
        instantiate(factory, key, arguments | settings, [_small_matrix()])
    return optimizer


def check_optimizer(config: Component) -> torch.optim.Optimizer:
    """Raise now what `build_optimizer` would raise only after the model has loaded. Returns one for small matrices."""
    return build_optimizer(config, [[_small_matrix()] for _ in range(1 + len(group_settings(config)))])


def require_a_rate(config: Component) -> None:
    """A lower default would change the result of stored runs, which have torch's."""
    if config.name == "adamw_8bit" and "lr" not in config.arguments:
        raise ConfigError(
            "optimizer.lr: without it adamw_8bit would take torch's 1e-3, fifty times adamw's rate here; "
            "set it, such as to 2.0e-5."
        )


def _small_matrix() -> torch.Tensor:
    return torch.nn.Parameter(torch.zeros(2, 2))


def _checked_settings(config: Component, settings: dict[str, Any], key: str) -> dict[str, Any]:
    for name in ("lr", "weight_decay", "eps"):
        checked(settings.get(name, 0), float, f"{key}.{name}")
    if config.name in _OPTIMIZERS and "betas" in settings:
        return settings | {"betas": tuple(map(float, checked(settings["betas"], _Betas, f"{key}.betas")))}
    return dict(settings)


def state_bytes(optimizer: torch.optim.Optimizer) -> float:
    """For each trained value, from a step of its like on a small matrix. AdamW's if it cannot be made again."""
    weight = torch.nn.Parameter(torch.ones(128, 1024, device="cpu"))
    weight.grad = torch.ones_like(weight)
    try:
        accepted = inspect.signature(type(optimizer)).parameters
        trial = type(optimizer)(
            [weight], **{key: value for key, value in optimizer.defaults.items() if key in accepted}
        )
        trial.step()
    # A researcher's optimizer may need anything.
    except Exception:
        return 8
    return sum(value.nbytes for value in trial.state[weight].values() if torch.is_tensor(value)) / weight.numel()
