"""A config as plain values that load again, with its secrets left out."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llmft.config.interpolation import Place, Reference
from llmft.config.schema import Config
from llmft.config.types import Component
from llmft.runtime import redacted
from llmft.runtime.redaction import REDACTED, hide, secrets_in

# Their values go to other people's code, so any of them may be a secret.
_COMPONENTS = ("objective", "optimizer", "scheduler")
_FREE_SECTIONS = {"variables", "algorithms", "callbacks", "loggers", "kwargs", "hf_kwargs", *_COMPONENTS}
_OWN_ARGUMENTS = {*((key, "name") for key in _COMPONENTS), ("scheduler", "t_warmup"), ("scheduler", "t_max")}
_VARIABLE = re.compile(r"\bvariables((?:\.[\w-]+)*)")
_RELATIVE = re.compile(r"\$\{\s*(\.+)([\w.-]+)")
_FROM_THE_ENVIRONMENT = re.compile(r"oc\.env:\s*['\"]?(\w+)")
_DEFAULT = re.compile(r"(oc\.env:\s*\w+)\s*,[^{}]*\}")


def dump_config(config: Config, keeps_settings: bool = False) -> dict[str, Any]:
    """A value from the environment stands as its reference.

    With `keeps_settings`, numbers and llmft's own settings stand as their values all the same.
    """
    hide(secrets_in(values := _plain(config)))
    values["variables"] = _used(values["variables"], config.references)

    def text_at(place: Place, value: Any) -> str | None:
        reference = config.references.get(place)
        if reference is None or not reference.reads_environment or reference.value != value:
            return None
        if keeps_settings and not _may_be_secret(place, value):
            return None
        # A variable's default may be a secret, and the mark for one does not parse there.
        texts = reference.text, _DEFAULT.sub(r"\1}", reference.text)
        return next((text for text in texts if redacted(text) == text), REDACTED)

    return _with_references(values, _escaped(redacted(values)), (), text_at)


def hide_secrets_of(values: dict[str, Any], references: Mapping[Place, Reference]) -> None:
    """Text from the environment counts as one, unless it is part of a setting of llmft's own, such as a path."""
    hide(secrets_in(values))
    own = [str(value) for key, value in flattened(_without_lists(values)) if not _is_free(tuple(key.split(".")))]
    read = (each.text for each in references.values() if not isinstance(each.value, int | float))
    texts = (os.environ.get(name, "") for text in read for name in _FROM_THE_ENVIRONMENT.findall(text))
    hide(text for text in texts if not any(text in setting for setting in own))


def _without_lists(values: dict[str, Any]) -> dict[str, Any]:
    lists = (key for key in ("eval_loader", "eval_tasks") if isinstance(values.get(key), list))
    return values | {key: dict(enumerate(values[key])) for key in lists}


def flattened(values: Mapping[str, Any], prefix: str = "", splits_arguments: bool = False) -> Iterator[tuple[str, Any]]:
    """The values that are set, by dotted key."""
    for key, value in values.items():
        # An algorithm or a callback counts even without arguments.
        if prefix in ("algorithms.", "callbacks.") and not (splits_arguments and value):
            yield f"{prefix}{key}", value or {}
        elif isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.", splits_arguments)
        elif value is not None:
            yield f"{prefix}{key}", value


def by_label(values: dict[str, Any]) -> dict[str, Any]:
    """A dumped config with each set and task of a list under its own key."""
    values = dict(values)
    for key in ("eval_loader", "eval_tasks"):
        if isinstance(values.get(key), list):
            items = values.pop(key)
            is_lone = key == "eval_loader" and len(items) == 1
            values |= {key if is_lone else f"{key}[{item['label']}]": item for item in items}
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, Component):
        return {"name": value.name, **value.arguments}
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list):
        return list(map(_plain, value))
    return {name: _plain(item) for name, item in value.items()} if isinstance(value, dict) else value


def _is_free(place: Place) -> bool:
    return not _FREE_SECTIONS.isdisjoint(place[:-1]) and place not in _OWN_ARGUMENTS


def _may_be_secret(place: Place, value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return _is_free(place) and not all(isinstance(item, int | float) for item in items)


def _used(variables: dict[str, Any], references: Mapping[Place, Reference]) -> dict[str, Any]:
    wanted: set[Place] = set()

    def is_wanted(place: Place) -> bool:
        return any(place[: len(other)] == other or other[: len(place)] == place for other in wanted)

    def kept(section: dict[str, Any], place: Place) -> dict[str, Any]:
        return {
            name: kept(value, (*place, str(name))) if isinstance(value, dict) else value
            for name, value in section.items()
            if is_wanted((*place, str(name)))
        }

    while True:
        used = (item for item in references.items() if item[0][0] != "variables" or is_wanted(item[0][1:]))
        found = {variable for place, each in used for variable in _variables_in(each.text, place)}
        if found == wanted:
            return kept(variables, ())
        wanted = found


def _variables_in(text: str, place: Place) -> Iterator[Place]:
    yield from (tuple(path.split(".")[1:]) for path in _VARIABLE.findall(text))
    for dots, path in _RELATIVE.findall(text) if place[0] == "variables" else ():
        yield (*map(str, place[1 : -len(dots)]), *path.split("."))


def _with_references(value: Any, shown: Any, place: Place, text_at: Callable[[Place, Any], str | None]) -> Any:
    """`shown` is `value` as it may be written."""
    if (text := text_at(place, value)) is not None:
        return text
    if isinstance(shown, dict):
        return {name: _with_references(value[name], item, (*place, name), text_at) for name, item in shown.items()}
    if isinstance(shown, list):
        return [_with_references(value[at], item, (*place, at), text_at) for at, item in enumerate(shown)]
    return shown


def _escaped(value: Any) -> Any:
    """A literal ${ must not become an interpolation when the file is loaded again."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
