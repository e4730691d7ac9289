"""Finds the repeated blocks of any model: the units that are sharded, compiled and recomputed."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from llmft.runtime import ConfigError, compat, listed, nearest

Blocks = dict[str, nn.Module]


def find_blocks(model: nn.Module) -> Blocks:
    """The blocks by their names in `model`, or nothing if it has no list of layers."""
    stacks = [
        {f"{name}.{index}": layer for index, layer in stack.named_children() if _can_be_a_block(layer)}
        for name, stack in _outermost(model, lambda module: isinstance(module, nn.ModuleList))
    ]
    declared = {name for module in model.modules() for name in compat.block_classes(module)}
    blocks = [stack for stack in stacks if any(type(layer).__name__ in declared for layer in stack.values())]
    # A quarter of transformers' models declare nothing.
    count = 2 if getattr(getattr(model, "config", None), "is_encoder_decoder", False) else 1
    largest = sorted(stacks, key=_parameter_count, reverse=True)[:count]
    blocks = blocks or [stack for stack in stacks if stack in largest]
    return {name: block for stack in blocks for name, block in stack.items()}


def blocks_of_classes(model: nn.Module, class_names: list[str]) -> Blocks:
    """The modules that `fsdp_config.wrap` names."""
    present = sorted(
        {type(module).__name__ for name, module in model.named_modules() if name and _can_be_a_block(module)}
    )
    for name in class_names:
        if name not in present:
            advice = f"did you mean {close}?" if (close := nearest(name, present)) else f"use {listed(present)}."
            raise ConfigError(f"fsdp_config.wrap: {type(model).__name__} has no block of class {name}; {advice}")
    return dict(_outermost(model, lambda module: type(module).__name__ in class_names))


def owning_their_weights(model: nn.Module, blocks: Blocks) -> Blocks:
    """The blocks that share no weight with the rest of the model. Sharding any other alone would untie it."""
    everywhere = _parameter_uses(model)
    return {
        name: block
        for name, block in blocks.items()
        if all(everywhere[parameter] == uses for parameter, uses in _parameter_uses(block).items())
    }


def _outermost(
    module: nn.Module, wanted: Callable[[nn.Module], bool], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if wanted(child):
            yield prefix + name, child
        else:
            yield from _outermost(child, wanted, f"{prefix}{name}.")


def _can_be_a_block(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
    return not is_container and next(module.parameters(), None) is not None


def _parameter_count(blocks: Blocks) -> int:
    return sum(parameter.numel() for block in blocks.values() for parameter in block.parameters())


def _parameter_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
