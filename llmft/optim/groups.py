"""Which weights train, and in which of the optimizer's groups."""

import re
from collections.abc import Iterable

import torch
from torch import nn

from llmft.config.optimizer import FROZEN, GROUPS, frozen_patterns, group_settings
from llmft.config.types import Component
from llmft.runtime import ConfigError, listed

Weights = list[nn.Parameter]


def weights_to_freeze(model: nn.Module, optimizer: Component) -> Weights:
    """`model` is the transformers model."""
    trained = _trained(model)
    matches = (_matching(model, trained, text, f"optimizer.{FROZEN}") for text in frozen_patterns(optimizer))
    frozen = list(dict.fromkeys(weight for weights in matches for weight in weights))
    if frozen and len(frozen) == len(trained):
        raise ConfigError(f"optimizer.{FROZEN}: it matches every weight, so nothing would train; narrow it.")
    return frozen


def weight_groups(model: nn.Module, optimizer: Component, weights: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Those of `weights` that no pattern matches, and then each pattern's. The first match counts."""
    rest, groups = dict.fromkeys(weight for weight in weights if weight.requires_grad), []
    for number, (text, _) in enumerate(group_settings(optimizer)):
        key = f"optimizer.{GROUPS}[{number}]"
        if not (own := [weight for weight in _matching(model, _trained(model), text, key) if weight in rest]):
            raise ConfigError(f"{key}: earlier groups have all the weights that {text} matches; move it up.")
        groups.append(own)
        for weight in own:
            del rest[weight]
    return [list(rest), *groups]  # type: ignore[list-item]


def require_groups(built: torch.optim.Optimizer, optimizer: Component) -> None:
    if group_settings(optimizer) and len(built.param_groups) == 1:
        raise ConfigError(
            f"optimizer.{GROUPS}: your build_optimizer makes one group; make them there, or remove the key."
        )


def describe_groups(model: nn.Module, optimizer: Component) -> str:
    """Empty if all weights are treated alike."""
    if not frozen_patterns(optimizer) and not group_settings(optimizer):
        return ""
    rest, *sizes = (sum(map(torch.numel, group)) for group in weight_groups(model, optimizer, model.parameters()))
    parts = [
        f"{size:,} in group {number} ({', '.join([text, *(f'{name} {value}' for name, value in settings.items())])})"
        for number, (size, (text, settings)) in enumerate(zip(sizes, group_settings(optimizer), strict=True), 1)
    ]
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    has_frozen = bool(frozen_patterns(optimizer)) and not hasattr(model, "peft_config")
    return "; ".join([f"{rest:,} with the optimizer's own settings", *parts, *[f"{frozen:,} frozen"] * has_frozen])


def _trained(model: nn.Module) -> Weights:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _matching(model: nn.Module, among: Weights, text: str, key: str) -> Weights:
    """By any of a tied weight's names, as transformers spells them or, only if that finds none, as llm-foundry does."""
    names = dict(model.named_parameters(remove_duplicate=False))
    found = {weight for name, weight in names.items() if re.search(text, name)}
    found = found or {weight for name, weight in names.items() if re.search(text, f"model.{name}")}
    if matches := [weight for weight in among if weight in found]:
        return matches
    kinds = {re.sub(r"\d+", "0", name): None for name, weight in names.items() if weight.requires_grad}
    cause = "only weights that are frozen already" if found else "no weight"
    raise ConfigError(f"{key}: {text} matches {cause}; those that train have names such as {listed(kinds, 'and', 16)}.")
