"""LoRA on stacked experts: which stacks get it, and a layer with peft's weights that never builds their product."""

import dataclasses
from collections.abc import Collection
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from llmft.config.adapter import KEY
from llmft.model.experts.forward import stack_names
from llmft.model.experts.layers import grouped_layers, has_stacked_experts
from llmft.model.lora.targets import linear_names
from llmft.runtime import ConfigError, say


class ExpertsAdapter(lora.ParamWrapper):
    """That of one stack. The next stack's wraps this one, as in peft."""

    def forward(self, *arguments: Any, adapters: Any = None, **options: Any) -> torch.Tensor:  # type: ignore[override]
        if not self.disable_adapters:
            [(name, scale)] = self.scaling.items()
            down, up = self.as_stacks(self.lora_A[name].weight, self.lora_B[name].weight)
            adapters = {**(adapters or {}), self.parameter_name: (down, up * scale)}
        return self.base_layer(*arguments, adapters=adapters, **options)

    def as_stacks(self, down: Any, up: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """peft's two matrices, as `[experts, rank, inputs]` and `[experts, rank, outputs]`."""
        return down.unflatten(0, (self.num_experts, -1)), up.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)


def adapters_of(layer: nn.Module) -> dict[str, ExpertsAdapter]:
    """By their stack's name."""
    return {part.parameter_name: part for part in layer.modules() if isinstance(part, ExpertsAdapter)}


def full_targets(model: nn.Module, settings: dict[str, Any], stored: Collection[str]) -> dict[str, Any]:
    """The targets by their whole names, or peft would take a short one such as `up_proj` for a stack's.

    `stored` names the weights of the checkpoint that the run goes on from.
    """
    stacks = [f"{path}.{name}" for path, layer in grouped_layers(model).items() for name in stack_names(layer)]
    _require_stacks(model, settings, stacks)
    if not has_stacked_experts(model):
        return {}
    is_all, wanted = settings.get("target_modules") == "all-linear", settings.get("target_parameters")
    if wanted is None and (obstacle := _obstacle(settings, stacks)):
        say(f"LoRA: the stacked experts stay frozen, since {obstacle}.")
        wanted = []
    names: Any = linear_names(model, short=True) if is_all else settings.get("target_modules")
    config = peft.LoraConfig(**settings | {"target_modules": names})
    paths = linear_names(model) if is_all else [path for path, _ in model.named_modules()]
    modules = [path for path in paths if names and check_target_module_exists(config, path)]
    stacks = [name for name in stacks if wanted is None or f".{name}".endswith(tuple(f".{end}" for end in wanted))]
    stacks = [name for name in stacks if _is_in_reach(config, name)]
    # What all-linear means is settled when a run begins.
    if is_all and (adapted := {name.partition(".lora_")[0] for name in stored if ".lora_" in name}):
        if (
            wanted is None
            and stacks
            and not (stacks := [name for name in stacks if name.rpartition(".")[0] in adapted])
        ):
            say("LoRA: a new run would adapt the stacked experts too; this one goes on as it began.")
        modules = [
            path for path in paths if path in adapted and not any(name.startswith(f"{path}.") for name in stacks)
        ]
    return {"target_parameters": stacks} | ({} if names is None else {"target_modules": modules})


def _obstacle(settings: dict[str, Any], stacks: list[str]) -> str | None:
    if not stacks:
        return "their layer is of a kind that takes no adapter"
    if settings.get("lora_dropout"):
        return "peft has no dropout for them; set lora_dropout=0 to adapt them"
    if settings.get("use_dora"):
        return "peft has no DoRA for them; set use_dora=false to adapt them"
    if settings.get("target_modules") != "all-linear":
        return f"target_modules is not all-linear; to adapt them, set target_parameters={_ends(stacks)}"
    return None


def _require_stacks(model: nn.Module, settings: dict[str, Any], stacks: list[str]) -> None:
    for name in settings.get("target_parameters", ()):
        if not any(f".{stack}".endswith(f".{name}") for stack in stacks):
            fix = f"choose among {_ends(stacks)}" if stacks else "remove the key"
            raise ConfigError(
                f"{KEY}.target_parameters: {name} is no stack of experts that {type(model).__name__} can adapt; {fix}."
            )
        for key in filter(settings.get, ("lora_dropout", "use_dora")):
            raise ConfigError(f"{KEY}.{key}: peft has none for target_parameters; remove one of the two keys.")


def _is_in_reach(config: peft.LoraConfig, stack: str) -> bool:
    """peft applies `exclude_modules` and `layers_to_transform` to modules alone."""
    return all(
        check_target_module_exists(dataclasses.replace(config, target_modules=[name.rpartition(".")[2]]), name)
        for name in (stack, stack.rpartition(".")[0])
    )


def _ends(stacks: list[str]) -> str:
    return f"[{', '.join(dict.fromkeys('.'.join(name.split('.')[-2:]) for name in stacks))}]"
