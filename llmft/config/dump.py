"""A config as plain values that load again, with its secrets left out."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llmft.config.schema import Config
from llmft.config.types import Component

REDACTED = "<redacted>"
# Not every name that ends in "token": pad_token and its kin are settings.
_SECRET_NAME = re.compile(
    r"^token$|(auth|access|api|hf|hub|session|bearer|github|refresh)_?token"
    r"|secret|passw(or)?d|credential|authorization|(api|access|private)[_-]?key",
    re.IGNORECASE,
)
# Other names that end so are secret where the value looks like a key: `eos_token: </s>` does not.
_KEY_NAME = re.compile(r"(token|key)$", re.IGNORECASE)
_KEY_VALUE = re.compile(r"[\w.+/=-]{16,}")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_PARAMETER = re.compile(r"([?&;][\w.-]*(?:token|key|secret|passw(?:or)?d|pwd|sig|signature)=)([^&;#\s]+)", re.I)
# A shorter value would be found inside innocent text.
SHORTEST_SECRET = 8


def dump_config(config: Config) -> dict[str, Any]:
    return _escaped(without_secrets(plain_config(config), config))


def plain_config(config: Config) -> dict[str, Any]:
    """With its secrets."""
    return _plain(config)


def without_secrets(value: Any, config: Config) -> Any:
    """Text or plain values, less what looks like a secret and what is one in the config or the environment."""
    secrets = {*_secrets(_plain(config)), *_secrets(os.environ)}
    return _redacted(value, sorted((text for text in secrets if len(text) >= SHORTEST_SECRET), key=len, reverse=True))


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values that are set, by dotted key."""
    for key, value in values.items():
        # An algorithm or a callback counts even without arguments.
        if prefix in ("algorithms.", "callbacks."):
            yield f"{prefix}{key}", value or {}
        elif isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _plain(value: Any) -> Any:
    if isinstance(value, Component):
        return {"name": value.name, **value.arguments}
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {name: _plain(item) for name, item in value.items()} if isinstance(value, dict) else value


def is_secret(name: Any, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    return bool(_SECRET_NAME.search(str(name)) or (_KEY_NAME.search(str(name)) and _KEY_VALUE.fullmatch(str(value))))


def _secrets(values: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _secrets(value)
        elif is_secret(name, value):
            yield str(value)


def _redacted(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: REDACTED if is_secret(name, item) else _redacted(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, REDACTED)
    return _URL_PARAMETER.sub(rf"\1{REDACTED}", _URL_LOGIN.sub(REDACTED, value))


def _escaped(value: Any) -> Any:
    """A literal ${ must not become an interpolation when the file is loaded again."""
    if isinstance(value, dict):
        return {name: _escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
