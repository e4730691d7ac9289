"""Makes a function an operator, which the compiler calls as it is.

A call costs the host half of what one of `torch.library.custom_op` does, and a block makes dozens.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("llmft", "FRAGMENT")


def operator(name: str, shapes: Callable[..., Any]) -> Callable[[Function], Function]:
    """For one that has no gradient, edits no input and returns none of them. `shapes` makes its results, unfilled."""

    def register(function: Function) -> Function:
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, torch.compiler.disable(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"llmft::{name}", shapes, lib=_LIBRARY)
        return cast(Function, getattr(torch.ops.llmft, name).default)

    return register
