"""Turns plain YAML values into the schema's types, naming the key and the fix when they don't fit."""

import dataclasses
import json
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from llmft.config.schema import Config
from llmft.config.types import Component
from llmft.runtime import ConfigError, listed, nearest

_TYPE_WORDS = {bool: ["true", "false"], int: ["a whole number"], float: ["a number"], str: ["text"], NoneType: ["null"]}
# What other trainers call our keys; no measure of spelling would find these.
_OTHER_NAMES = {
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "batch_size": "global_train_batch_size",
    "epochs": "max_duration",
    "max_steps": "max_duration",
    "num_train_epochs": "max_duration",
    "output_dir": "save_folder",
}


def all_keys(schema: Any, prefix: str = "") -> Iterator[str]:
    """The dotted name of every key and section."""
    for name, hint in _hints(schema).items():
        yield prefix + name
        if section := _section_type(hint):
            yield from all_keys(section, f"{prefix}{name}.")


def _hints(schema: Any) -> dict[str, Any]:
    return get_type_hints(schema, include_extras=True)


def alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _section_type(hint: Any) -> Any:
    sections = [option for option in alternatives(hint) if dataclasses.is_dataclass(option) and option is not Component]
    return sections[0] if sections else None


def convert(values: dict[str, Any], schema: Any, prefix: str = "") -> Any:
    hints = _hints(schema)
    # First, or a misspelt key would be reported as the right one missing.
    for name in (name for name in values if name not in hints):
        raise ConfigError(f"{prefix}{name}: unknown key; {_advice(str(name), prefix, list(hints))}")
    converted = {}
    for field in dataclasses.fields(schema):
        key, hint = prefix + field.name, hints[field.name]
        required = field.default is field.default_factory is dataclasses.MISSING
        value = values.get(field.name)
        # A heading with nothing under it reads as null.
        is_blank_heading = value is None and NoneType not in alternatives(hint) and field.default is dataclasses.MISSING
        if field.name in values and not is_blank_heading:
            default = None if field.default_factory is dataclasses.MISSING else field.default_factory()
            converted[field.name] = _component(value, default, key) if hint is Component else checked(value, hint, key)
        elif required and _section_type(hint):
            converted[field.name] = convert({}, hint, f"{key}.")
        elif required:
            raise ConfigError(f"{key}: missing; add it to the file, or pass {key}=... after the file's name.")
    return schema(**converted)


def _advice(name: str, prefix: str, siblings: list[str]) -> str:
    by_last_name = {key.rpartition(".")[2]: key for key in reversed([*all_keys(Config)])} | _OTHER_NAMES
    if name not in by_last_name and (sibling := nearest(name, siblings)):
        return f"did you mean {prefix}{sibling}?"
    if elsewhere := nearest(name, by_last_name):
        return f"did you mean {by_last_name[elsewhere]}?"
    return f"the keys here are {listed(siblings, 'and', limit=len(siblings))}."


def _component(value: Any, default: Any, key: str) -> Component:
    if not isinstance(value, dict):
        meant = _shown(value) if isinstance(value, str) else default.name
        raise ConfigError(f"{key}: {_shown(value)} is not valid; write {key}: {{name: {meant}, ...}}.")
    arguments = {argument: given for argument, given in value.items() if given is not None}
    name = checked(arguments.pop("name", default.name), str, f"{key}.name")
    if name == default.name:
        arguments = default.arguments | arguments
    return Component(name, arguments)


def checked(value: Any, hint: Any, key: str) -> Any:
    option = next((option for option in alternatives(hint) if _fits(value, option)), None)
    if option is None:
        raise ConfigError(_refusal(value, hint, key))
    option = get_args(option)[0] if get_origin(option) is Annotated else option
    if dataclasses.is_dataclass(option):
        return convert(value, option, f"{key}.")
    if get_origin(option) is list:
        return [checked(item, get_args(option)[0], f"{key}[{index}]") for index, item in enumerate(value)]
    if get_origin(option) is dict:
        name_hint, item_hint = get_args(option)
        return {
            checked(name, name_hint, key): checked(item, item_hint, f"{key}.{name}") for name, item in value.items()
        }
    return value


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return True
    if origin is Annotated:
        return _fits(value, arguments[0]) and arguments[1].holds(value)
    if origin is Literal:
        return value in arguments
    if dataclasses.is_dataclass(hint):
        return isinstance(value, dict)
    # Exact types, because Python counts true as the number 1.
    return type(value) is (origin or hint) or (hint is float and type(value) is int)


def _words(hint: Any) -> list[str]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return [arguments[1].description]
    if origin is Literal:
        return list(arguments)
    return _TYPE_WORDS.get(hint) or ["a list" if origin is list else "a section of keys"]


def _refusal(value: Any, hint: Any, key: str) -> str:
    choices = [word for option in alternatives(hint) for word in _words(option)]
    message = f"{key}: {_shown(value)} is not valid; use {listed(choices)}."
    if "text" in choices and isinstance(value, int | float):
        return f"{message} Put it in quotes to keep it as written."
    if isinstance(value, str) and (close := nearest(value, [word for word in choices if " " not in word])):
        return f"{message} Did you mean {close}?"
    return message


def _shown(value: Any) -> str:
    # Containers are not echoed: they may hold secrets.
    if isinstance(value, dict | list):
        return "a section" if isinstance(value, dict) else "a list"
    return json.dumps(value, ensure_ascii=False, default=str)
