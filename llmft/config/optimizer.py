"""The keys of `optimizer` that pick weights, which llmft reads itself."""

import re
from typing import Any

from llmft.config.convert import checked
from llmft.config.types import Component, Text
from llmft.runtime import ConfigError, explained

FROZEN, GROUPS, PATTERN = "disable_grad", "param_groups", "param_str_match"


def frozen_patterns(optimizer: Component) -> list[str]:
    given = checked(optimizer.arguments.get(FROZEN, []), list[Text] | Text, f"optimizer.{FROZEN}")
    return [_pattern(text, f"optimizer.{FROZEN}") for text in ([given] if isinstance(given, str) else given)]


def group_settings(optimizer: Component) -> list[tuple[str, dict[str, Any]]]:
    """Each group's pattern, and its own settings."""
    given, groups = checked(optimizer.arguments.get(GROUPS, []), list[dict[str, Any]], f"optimizer.{GROUPS}"), []
    for number, group in enumerate(given):
        key = f"optimizer.{GROUPS}[{number}].{PATTERN}"
        settings = {name: group[name] for name in group if name != PATTERN and group[name] is not None}
        if PATTERN not in group:
            raise ConfigError(f"{key}: missing; add a regular expression for the names of the group's weights.")
        groups.append((_pattern(checked(group[PATTERN], Text, key), key), settings))
    return groups


def _pattern(text: str, key: str) -> str:
    fix = r"write one such as 'layers\.[0-3]\.', in single quotes"
    with explained(f"{key}: {text} is no regular expression", fix, re.error):
        return re.compile(text).pattern
