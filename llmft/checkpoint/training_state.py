"""Turns the model, the optimizer and other stateful objects into a checkpoint's contents, and back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from llmft.checkpoint import tree
from llmft.checkpoint.load import Checkpoint
from llmft.checkpoint.tree import Reference, Tensors
from llmft.model.loading.ties import tied_names
from llmft.model.lora.adapter import adapter_of
from llmft.model.lora.token_rows import ROWS
from llmft.parallel import ranks
from llmft.runtime import ConfigError, listed
from llmft.runtime.compat import VERSIONS
from llmft.sharding.apply import reshard
from llmft.sharding.tensors import zeros_beside

# Set from the config and the step's number.
_NEVER_SAVED = ("params", "lr", "initial_lr")


def stored_names(weights: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each name in a state dict, that of its tensor in a checkpoint. Tied weights are stored once."""
    return {name: f"model.{names[0]}" for names in tied_names(weights.items()) for name in names}


def saved_weights(model: nn.Module) -> Tensors:
    """With an adapter only its own, since the base's files have the rest."""
    reshard(model)
    weights = model.state_dict(keep_vars=True)
    if (adapter := adapter_of(model)) is None:
        return weights
    own = tuple(f".{name}" for name in adapter.frozen_names)
    return {
        name: weight
        for name, weight in weights.items()
        if getattr(weight, "requires_grad", False) or f".{name}".endswith(own)
    }


def capture_weights(model: nn.Module, tensors: Tensors) -> dict[str, str]:
    weights = saved_weights(model)
    if others := [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise ConfigError(f"model: {others[0]} in its state_dict is no tensor, so it cannot be saved; use a buffer.")
    names = stored_names(weights)
    tensors.update({stored: weights[name] for name, stored in names.items()})
    return names


def require_same_weights(checkpoint: Checkpoint, saved: Mapping[str, str], weights: Mapping[str, torch.Tensor]) -> None:
    """`saved` is the checkpoint's `stored_names` for the module whose state dict is `weights`."""
    if differing := sorted(saved.keys() ^ weights.keys()):
        problem = "has other tensor names than the model"
    elif differing := [name for name in weights if checkpoint.layout(saved[name])[0] != weights[name].shape]:
        problem = "has other shapes than the model"
    else:
        tied, saved_tied = Counter(map(id, weights.values())), Counter(saved.values())
        differing = [name for name in weights if tied[id(weights[name])] != saved_tied[saved[name]]]
        problem = "ties other weights than the model"
    if differing:
        then, now = checkpoint.state["versions"]["transformers"], VERSIONS["transformers"]
        stack = "" if then == now else f", and transformers {then} as then, not {now}"
        raise ConfigError(
            f"{checkpoint} {problem}: {listed(differing, 'and', limit=4)}; "
            f"use the model that it was saved from, with the same peft_config if it had one{stack}."
        )


def load_weights(checkpoint: Checkpoint, model: nn.Module) -> None:
    """Every rank must call this."""
    weights, saved = saved_weights(model), checkpoint.state["weights"]
    if ("base" in checkpoint.state) != (adapter_of(model) is not None):
        kind = "an adapter" if "base" in checkpoint.state else "a whole model"
        raise ConfigError(
            f"load_path: {checkpoint} holds {kind}, unlike this run; turn it into a model with `llmft export`, "
            "and name that in model.pretrained_model_name_or_path."
        )
    if (adapter := adapter_of(model)) and adapter.row_token_ids != checkpoint.state["base"].get("row_token_ids", []):
        weights, saved = ({name: each[name] for name in each if not name.endswith(ROWS)} for each in (weights, saved))
    with ranks.together():
        require_same_weights(checkpoint, saved, weights)
        checkpoint.read_into({saved[name]: weight for name, weight in weights.items()})


class OptimizerState:
    """Make it before the first step: a group's setting is saved only if the optimizer has changed it since."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module):
        self._optimizer = optimizer
        self._first_settings = [dict(group) for group in optimizer.param_groups]
        names = {id(weight): name for name, weight in model.named_parameters()}
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        # In the order in which a state dict numbers them.
        self._weights = {names.get(id(weight), str(number)): weight for number, weight in enumerate(weights)}

    def capture(self, tensors: Tensors) -> dict[str, Any]:
        values, names = self._optimizer.state_dict(), dict(enumerate(self._weights))
        states = {names.get(key, key): state for key, state in values.pop("state").items()}
        # In one order on all ranks, since `_by_rows` may reduce.
        for name in sorted(states.keys() & self._weights.keys()):
            states[name] = {key: _by_rows(value, self._weights[name], key) for key, value in states[name].items()}
        del values["param_groups"]
        groups = [
            {key: value for key, value in now.items() if key not in _NEVER_SAVED and value is not first.get(key)}
            for now, first in zip(self._optimizer.param_groups, self._first_settings, strict=True)
        ]
        return {
            "class": type(self._optimizer).__name__,
            "state": {name: tree.split(state, f"optimizer.{name}", tensors) for name, state in states.items()},
            "groups": tree.split(groups, "optimizer_groups", tensors),
            "rest": tree.split(values, "optimizer_rest", tensors),
        }

    def load(self, checkpoint: Checkpoint) -> None:
        saved, current = checkpoint.state["optimizer"], self._optimizer.state_dict()
        if (saved["class"], len(saved["groups"])) != (type(self._optimizer).__name__, len(current["param_groups"])):
            raise ConfigError(
                f"optimizer: {checkpoint} holds the state of {saved['class']} with {len(saved['groups'])} group(s) of "
                "weights; build that one, or start anew from its weights with load_path and load_weights_only=true."
            )
        loader = _Loader(checkpoint, next(iter(self._weights.values())))
        numbers = {name: number for number, name in enumerate(self._weights)}
        states = {
            numbers.get(name, name): loader.join(state, beside=self._weights.get(name))
            for name, state in saved["state"].items()
        }
        groups = [now | then for now, then in zip(current["param_groups"], loader.join(saved["groups"]), strict=True)]
        rest = loader.join(saved["rest"])
        loader.fill()
        self._optimizer.load_state_dict({"state": states, "param_groups": groups} | rest)
        # Loading has replaced the settings with copies.
        for first, now, then in zip(self._first_settings, self._optimizer.param_groups, saved["groups"], strict=True):
            first.update({key: value for key, value in now.items() if key not in then})


def _by_rows(value: Any, weight: torch.Tensor, key: str) -> Any:
    """A piece of a weight's optimizer state, laid out as `zeros_beside` will make room for it."""
    if not isinstance(value, torch.Tensor) or not isinstance(weight, DTensor):
        return value
    if isinstance(value, DTensor):
        is_whole = all(not placement.is_partial() for placement in value.placements)
        return value if is_whole else value.redistribute(placements=[Replicate()] * value.device_mesh.ndim)
    if value.numel() > 1 and weight.to_local().shape != weight.shape:
        raise ConfigError(
            f"optimizer: its {key} is a plain tensor beside a sharded weight, so only one rank's would be saved; "
            "make it with torch.zeros_like(weight), or set save_interval=never."
        )
    return value


def named_by_class(objects: Iterable[Any]) -> dict[str, Any]:
    """A second object of one class is `Name#2`."""
    named: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for item in objects:
        name = type(item).__qualname__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = item
    return named


def capture_objects(objects: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
    """The `state_dict` of each object that has any state. Composer gives every algorithm one of its `repr` alone."""
    states = {name: item.state_dict() for name, item in objects.items()}
    return {
        name: tree.split(state, name, tensors) for name, state in states.items() if state and list(state) != ["repr"]
    }


def load_objects(checkpoint: Checkpoint, objects: Mapping[str, Any], model: nn.Module) -> None:
    current: Tensors = {}
    capture_objects(objects, current)
    loader = _Loader(checkpoint, next(model.parameters()), current)
    states = {name: loader.join(state) for name, state in checkpoint.state["objects"].items() if name in objects}
    loader.fill()
    for name, state in states.items():
        objects[name].load_state_dict(state)


class _Loader:
    """Makes room for saved tensors in this run's sharding, which need not be the saving run's."""

    def __init__(self, checkpoint: Checkpoint, any_weight: torch.Tensor, current: Tensors | None = None):
        self._checkpoint = checkpoint
        self._any_weight = any_weight
        self._current = current or {}
        self._targets: Tensors = {}

    def join(self, saved: Any, beside: torch.Tensor | None = None) -> Any:
        return tree.join(saved, lambda reference: self._make_room(reference, beside))

    def fill(self) -> None:
        self._checkpoint.read_into(self._targets)

    def _make_room(self, reference: Reference, beside: torch.Tensor | None) -> torch.Tensor:
        name = reference["$tensor"]
        shape, dtype = self._checkpoint.layout(name)
        beside = self._current.get(name) if beside is None else beside
        if beside is None and reference["sharded"]:
            beside = self._any_weight
        if beside is not None and (shape or name in self._current):
            self._targets[name] = zeros_beside(beside, shape, dtype)
        else:
            device = "cpu" if reference["on_cpu"] else self._any_weight.device
            self._targets[name] = torch.zeros(shape, dtype=dtype, device=device)
        return self._targets[name]
