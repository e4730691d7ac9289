"""Finds the class or function that a config names, and calls it with the config's arguments."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from llmft.runtime import ConfigError, explained, first_line, listed, nearest

# By what transformers and TRL call them.
_OUR_NAMES = {
    "learning_rate": "lr",
    "loss_type": "loss",
    "ref_model": "reference",
    "simpo_gamma": "margin",
    "center_rewards_coefficient": "center",
    "lmbda": "on_policy",
    "reward_funcs": "rewards",
    "num_generations": "samples",
    "max_completion_length": "max_new_tokens",
}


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
    fix = "install its module or put it in the working directory"
    with explained(f"{key}: cannot import {name}", fix, (ImportError, AttributeError, ValueError)):
        found = pkgutil.resolve_name(name)
    if base is not None and not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key}: {name} is not a subclass of {base.__name__}; name one that is.")
    if not callable(found):
        raise ConfigError(f"{key}: {name} cannot be called; name a class or a function.")
    return found


def instantiate(factory: Callable[..., Any], key: str, arguments: Mapping[str, Any], *leading: Any) -> Any:
    """`factory(*leading, **arguments)`, with a wrong argument reported under the config's `key`."""
    check_arguments(factory, key, arguments, len(leading))
    try:
        return factory(*leading, **arguments)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{key}: {first_line(error)}; check the values of {listed(arguments, 'and') or key}."
        ) from None


def check_arguments(factory: Callable[..., Any], key: str, arguments: Mapping[str, Any], leading: int = 0) -> None:
    parameters = list(inspect.signature(factory).parameters.values())[leading:]
    defaults = {parameter.name: parameter.default for parameter in parameters}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name, value in arguments.items():
        if name not in defaults and not takes_any:
            if close := nearest(_OUR_NAMES.get(name, str(name)), defaults):
                raise ConfigError(f"{key}.{name}: unknown key; did you mean {key}.{close}?")
            known = listed(defaults, "and") or "none"
            raise ConfigError(f"{key}.{name}: unknown key; remove it or set it to null. The keys here are {known}.")
        # Any text would count as true.
        if isinstance(defaults.get(name), bool) and not isinstance(value, bool):
            raise ConfigError(f"{key}.{name}: the value is not valid; use true or false.")
