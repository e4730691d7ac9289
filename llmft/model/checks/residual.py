"""Tells a block of the usual residual plan by what it does with made-up parts."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from llmft.activations.checkpointing import forward_owner
from llmft.model.checks.layer_kinds import find_layers, is_a_librarys, made_up
from llmft.model.forward.layer_kernels import Layers, Norm
from llmft.model.forward.residual import Residual


def find_residuals(blocks: Sequence[nn.Module], layers: Layers) -> dict[nn.Module, Residual]:
    return find_layers(blocks, [functools.partial(_as_residual, layers)])


def _as_residual(layers: Layers, block: nn.Module) -> Residual | None:
    """A copy runs as in training."""
    forward, children = forward_owner(block).forward.__func__, dict(block.named_children())
    if not is_a_librarys(forward):
        return None
    # So large that a clamp shows.
    rows, *results = (1e5 * each for each in made_up(torch.device("cpu"), torch.float32, *[[1, 3, 400]] * 5))
    heard: list[tuple[str, torch.Tensor, dict[str, Any]]] = []

    def part(name: str, hidden_states: torch.Tensor, **options: Any) -> Any:
        heard.append((name, hidden_states.clone(), options))
        result = results[len(heard) - 1].clone()
        return (result, None) if options else result

    _, _, *parameters = inspect.signature(forward).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    marks = {each.name: object() for each in parameters}
    # Not `copy.copy`, which would build a sharded block anew.
    double = object.__new__(type(block))
    vars(double).update(vars(block), training=True, **{name: functools.partial(part, name) for name in children})
    output = forward(double, rows.clone(), **marks)
    names, inputs, options = zip(*heard, strict=True)
    middle = rows + results[1]
    expected = rows, results[0], middle, results[2], middle + results[3]
    is_usual = options == ({}, marks, {}, {}) and all(map(torch.equal, (*inputs, output), expected))
    has_norms = all(isinstance(layers.get(children[name]), Norm) for name in names[::2])
    return Residual(block, names, defaults) if is_usual and has_norms else None
