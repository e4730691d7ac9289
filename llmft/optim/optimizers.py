"""Builds the optimizer that a config names."""

import inspect
from collections.abc import Iterable
from typing import Annotated

import torch
from composer.optim import DecoupledAdamW

from llmft.config import checked
from llmft.config.components import instantiate, resolve
from llmft.config.types import Component, Rule
from llmft.optim.adamw_8bit import AdamW8bit
from llmft.optim.lion import DecoupledLionW

_Betas = Annotated[list[float], Rule("two numbers, such as [0.9, 0.999]", lambda numbers: len(numbers) == 2)]
_OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adamw_8bit": AdamW8bit,
    "decoupled_adamw": DecoupledAdamW,
    "decoupled_lionw": DecoupledLionW,
    "sgd": torch.optim.SGD,
}


def build_optimizer(config: Component, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    for name in ("lr", "weight_decay", "eps"):
        checked(config.arguments.get(name, 0), float, f"optimizer.{name}")
    arguments = dict(config.arguments)
    if config.name in _OPTIMIZERS and "betas" in arguments:
        arguments["betas"] = tuple(map(float, checked(arguments["betas"], _Betas, "optimizer.betas")))
    if config.name == "adamw" and not arguments.get("foreach"):
        arguments.setdefault("fused", True)
    return instantiate(resolve(config.name, "optimizer.name", _OPTIMIZERS), "optimizer", arguments, list(parameters))


def check_optimizer(config: Component) -> torch.optim.Optimizer:
    """Raise now what `build_optimizer` would raise only after the model has loaded. Returns one for a small matrix."""
    return build_optimizer(config, [torch.nn.Parameter(torch.zeros(2, 2))])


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
