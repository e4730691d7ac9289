"""Gives one module another `forward` for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def standing_in(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    compiled = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if compiled is not None:
            module.forward = compiled
