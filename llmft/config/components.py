"""Finds the class or function that a config names, and calls it with the config's arguments."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from llmft.errors import ConfigError, first_line, listed, nearest


def resolve(name: str, key: str, built_ins: Mapping[str, Any] | None = None, base: type | None = None) -> Any:
    """A short name picks one of `built_ins`; an import path picks the user's own, a subclass of `base` if given."""
    built_ins = built_ins or {}
    if name in built_ins:
        return built_ins[name]
    if "." not in name and ":" not in name:
        close = nearest(name, built_ins)
        choices = listed([*built_ins, "an import path such as my_module.my_name"])
        raise ConfigError(
            f'{key}: "{name}" is not available; use {choices}.' + (f" Did you mean {close}?" if close else "")
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}: cannot import {name} ({first_line(error)}); install its module or put it in the working directory."
        ) from None
    if base is not None and not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key}: {name} is not a subclass of {base.__name__}; name one that is.")
    if not callable(found):
        raise ConfigError(f"{key}: {name} cannot be called; name a class or a function.")
    return found


def instantiate(factory: Callable[..., Any], key: str, arguments: Mapping[str, Any], *leading: Any) -> Any:
    """`factory(*leading, **arguments)`, with a wrong argument reported under the config's `key`."""
    parameters = list(inspect.signature(factory).parameters.values())[len(leading) :]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        accepted = [parameter.name for parameter in parameters]
        for name in arguments:
            if name not in accepted:
                close = nearest(str(name).replace("learning_rate", "lr"), accepted)
                advice = (
                    f"did you mean {key}.{close}?"
                    if close
                    else f"remove it. It takes {listed(accepted, 'and') or 'none'}."
                )
                raise ConfigError(f"{key}.{name}: unknown key; {advice}")
    try:
        return factory(*leading, **arguments)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{key}: {first_line(error)}; check the values of {listed(arguments, 'and') or key}."
        ) from None
