"""Writes the JSON Schema that `llmft schema` prints, from the typed schema and the manual's tables of keys."""

import dataclasses
import json
import re
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from llmft.config.convert import alternatives
from llmft.config.schema import JSON_SCHEMA, Config
from llmft.config.types import Component

Node = dict[str, Any]

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null"}
# `???` is omegaconf's mark for a value that an override must give.
_RESOLVED_LATER = {"type": "string", "pattern": r"\$\{.+\}|^\?\?\?$"}
_MANUAL = Path(__file__).parents[1] / "docs" / "config.md"


def json_schema(root: type = Config) -> Node:
    """No key is required in it, since an override may give any. Ranges and rules between keys are the loader's."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "llmft config",
        **_section(root, "", _meanings()),
        "definitions": {"resolved_later": _RESOLVED_LATER},
    }


def _section(schema: Any, prefix: str, meanings: dict[str, str]) -> Node:
    hints = get_type_hints(schema, include_extras=True)
    properties = {}
    for field in dataclasses.fields(schema):
        key, hint = prefix + field.name, hints[field.name]
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        # A heading with nothing under it reads as null, and the loader then takes the default.
        may_be_blank = field.default_factory is not dataclasses.MISSING
        node = _value(hint | None if may_be_blank else hint, key, meanings)
        if description := _description(hint, meanings.get(re.sub(r"^(\w+_loader|eval_tasks)\.(\*\.)?", "", key))):
            node["description"] = description
        if isinstance(default, Component):
            node["default"] = {"name": default.name, **default.arguments}
            # Only offered for completion: which arguments are right depends on the name.
            node["anyOf"][0]["properties"] |= {name: {} for name in default.arguments}
        elif default is not dataclasses.MISSING and not dataclasses.is_dataclass(default):
            node["default"] = default
        properties[field.name] = node
    return _closed(properties)


def _value(hint: Any, key: str, meanings: dict[str, str]) -> Node:
    if hint is Any:
        return {}
    options = [_option(option, key, meanings) for option in alternatives(hint)]
    # As one list, so that an editor's complaint names all of the choices.
    choices = [choice for option in options for choice in option.get("enum", ())]
    options = [{"enum": choices}] * bool(choices) + [option for option in options if "enum" not in option]
    return {"anyOf": [*options, {"$ref": "#/definitions/resolved_later"}]}


def _option(hint: Any, key: str, meanings: dict[str, str]) -> Node:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _option(arguments[0], key, meanings)
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is list:
        return {"type": "array", "items": _value(arguments[0], f"{key}.*", meanings)}
    if origin is dict:
        item = _value(arguments[1], f"{key}.*", meanings)
        if get_origin(arguments[0]) is Literal:
            return _closed(dict.fromkeys(get_args(arguments[0]), item))
        return {"type": "object", "additionalProperties": item}
    if hint is Component:
        return {"type": "object", "properties": {"name": {"type": ["string", "null"]}}}
    if dataclasses.is_dataclass(hint):
        return _section(hint, f"{key}.", meanings)
    return {"type": _TYPE_NAMES[hint]}


def _closed(properties: dict[str, Node]) -> Node:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _description(hint: Any, meaning: str | None) -> str:
    rules = [get_args(option)[1].description for option in alternatives(hint) if get_origin(option) is Annotated]
    sentences = [meaning, *(f"Takes {rule}" for rule in rules if rule != "text")]
    return " ".join(f"{sentence.rstrip('.')}." for sentence in sentences if sentence)


def _meanings() -> dict[str, str]:
    """By key, from the manual's rows of key, default and meaning."""
    manual = _MANUAL.read_text(encoding="utf-8")
    return {
        key: re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", meaning)
        for keys, meaning in re.findall(r"^\| (`[^|\n]+) \|[^|\n]*\| (.+) \|$", manual, re.MULTILINE)
        for key in re.findall(r"`([\w.]+)`", keys)
    }


if __name__ == "__main__":
    JSON_SCHEMA.write_text(json.dumps(json_schema()) + "\n", encoding="utf-8")
