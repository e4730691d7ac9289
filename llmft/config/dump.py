"""A config as plain values that load again, with its secrets left out."""

import dataclasses
import os
import re
from collections.abc import Iterator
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
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
# A shorter value would be found inside innocent text.
_SHORTEST_SECRET = 8


def dump_config(config: Config) -> dict[str, Any]:
    values = _plain(config)
    from_environment = [
        value for name, value in os.environ.items() if _SECRET_NAME.search(name) or name.endswith("_TOKEN")
    ]
    secrets = [secret for secret in [*_secrets(values), *from_environment] if len(secret) >= _SHORTEST_SECRET]
    return _redacted(values, secrets)


def _plain(value: Any) -> Any:
    if isinstance(value, Component):
        return {"name": value.name, **value.arguments}
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def _is_secret(name: Any, value: Any) -> bool:
    return value is not None and not isinstance(value, bool) and _SECRET_NAME.search(str(name)) is not None


def _secrets(values: dict[Any, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _secrets(value)
        elif _is_secret(name, value):
            yield str(value)


def _redacted(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: REDACTED if _is_secret(name, item) else _redacted(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, REDACTED)
    # A literal ${ must not become an interpolation when the file is loaded again.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", _URL_LOGIN.sub(REDACTED, value))
