"""Compiles the blocks, the final norm and the loss."""

import itertools
from collections.abc import Container, Sequence

import torch
from torch import nn

from llmft.activations.checkpointing import Forward, forward_owner
from llmft.kernels import cross_entropy

# Each takes 10 to 30 seconds to compile.
MOST_GRAPHS = 4


def compile_blocks(model: nn.Module, blocks: Sequence[nn.Module], on_kernels: Container[nn.Module]) -> None:
    for block in [*itertools.chain(*kinds_to_compile(blocks)), *outer_norms(model, blocks, on_kernels)]:
        owner = forward_owner(block)
        # The method alone, so that FSDP's hooks stay outside the graph and all blocks of a class share it.
        owner.forward = compiled(owner.forward)


def kinds_to_compile(blocks: Sequence[nn.Module]) -> list[list[nn.Module]]:
    """The blocks that share each graph, for the commonest kinds."""
    kinds: dict[tuple, list[nn.Module]] = {}
    for block in blocks:
        kinds.setdefault(tuple(map(_settings_of, block.modules())), []).append(block)
    return sorted(kinds.values(), key=len, reverse=True)[:MOST_GRAPHS]


def _settings_of(part: nn.Module) -> tuple:
    switches = (value for name, value in vars(part).items() if type(value) is bool and not name.startswith("_"))
    trains = (weight.requires_grad for weight in part.parameters(recurse=False))
    return type(part), getattr(part, "sliding_window", None), *switches, *trains


def outer_norms(model: nn.Module, blocks: Sequence[nn.Module], on_kernels: Container[nn.Module]) -> list[nn.Module]:
    """Layers with only vectors for weights, of a class that the blocks use, and in no compiled block or kernel."""
    inside = {part for block in blocks for part in block.modules()}
    classes = {type(part) for part in inside if {weight.ndim for weight in part.parameters(recurse=False)} == {1}}
    rare = set(blocks).difference(*kinds_to_compile(blocks))
    inside.difference_update(part for block in rare for part in block.children() if not list(part.children()))
    return [part for part in model.modules() if type(part) in classes and part not in inside and part not in on_kernels]


def compiled(function: Forward) -> Forward:
    return torch.compile(function, dynamic=True)


def fast_loss_kernel(device: torch.device) -> cross_entropy.CrossEntropyKernel:
    if device.type != "cuda":
        return compiled(cross_entropy.cross_entropy_and_gradient)
    from llmft.kernels.cross_entropy_triton import cross_entropy_in_place

    return cross_entropy_in_place
