"""The one filter that takes secrets out of all that llmft prints or saves."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

REDACTED = "<redacted>"
# A shorter value would be found inside innocent text.
SHORTEST_SECRET = 8

# Not every name that ends in "token": pad_token and its kin are settings.
_SECRET_NAME = re.compile(
    r"^(token|pass|pwd|cookie|(x-)?auth)$|(auth|access|api|hf|hub|session|bearer|github|refresh)_?token"
    r"|secret(?!ar|ion|ive)|passw(or)?d|credential|authorization|(api|access|private)[_-]?key",
    re.IGNORECASE,
)
# Other names that end so are secret where the value looks like a key: `eos_token: </s>` does not.
_KEY_NAME = re.compile(r"(token|key)$", re.IGNORECASE)
_KEY_VALUE = re.compile(r"[\w.+/=-]{16,}")
# In each, the first group is what stands before the secret.
_SECRET_SHAPES = [
    re.compile(r"(://)(?:[^/\s:@]*:(?!\d+/)\S+|[^/\s]+)(?=@)"),
    re.compile(r"([?&;][\w.-]{0,40}(?:token|key|secret|passw(?:or)?d|pwd|sig|signature)=)[^&;#\s]+", re.IGNORECASE),
    re.compile(
        r"(authorization[\"']?[:=] ?[\"']?(?:bearer|basic|token) |\bbearer (?=[\w.~+/=-]*\d|\w{20}))[\w.~+/=-]{6,}",
        re.I,
    ),
    re.compile(r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]+"),
    re.compile(
        r"((?<![\w-]))(?:(?:hf|gh[opsur])_[^\W_]{20,}|(?:sk-(?=[\w-]*[^\W_]{16})|glpat-|xox[abpr]-|github_pat_)[\w-]{20,})"
    ),
    re.compile(r"(\b)(?:A[KS]IA[A-Z\d]{16}|dapi[a-f\d]{32})\b"),
]
# As in `--password=x` or a header. After a space only a value with a digit counts, since prose follows colons too.
_NAMED_VALUE = re.compile(r"(?<![\w-])([\w-]{1,64})([:=]|: (?=[^\s\d]{0,64}\d))(?=([^\s\"',;&<$][^\s\"',;&]{3,}))")
_known: set[str] = set()


def is_secret(name: Any, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    return bool(_SECRET_NAME.search(str(name)) or (_KEY_NAME.search(str(name)) and _KEY_VALUE.fullmatch(str(value))))


def looks_secret(text: str) -> bool:
    """Whether a part of it does, by its shape alone."""
    return _without(text, []) != text


def secrets_in(values: Any) -> Iterator[str]:
    """Those that their names give away, at any depth."""
    for name, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        if isinstance(value, dict | list):
            yield from secrets_in(value)
        elif is_secret(name, value):
            yield str(value)


def hide(secrets: Iterable[str]) -> None:
    """From now on, wherever they turn up."""
    _known.update(secrets)


def suspect_variables() -> dict[str, str]:
    """Those of the environment that may hold a secret. `PWD` is the shell's working directory, and no password."""
    return {name: value for name, value in os.environ.items() if name != "PWD" and len(value) >= SHORTEST_SECRET}


def redacted(value: Any) -> Any:
    """Text or plain values, less what looks like a secret and what is one in a config or the environment."""
    secrets = {text for text in (*_known, *secrets_in(suspect_variables())) if len(text) >= SHORTEST_SECRET}
    return _without(value, sorted(secrets, key=len, reverse=True))


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: REDACTED if is_secret(name, item) else _without(item, secrets) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, REDACTED)
    for shape in _SECRET_SHAPES:
        value = shape.sub(rf"\1{REDACTED}", value)
    for name, sign, text in _NAMED_VALUE.findall(value):
        if is_secret(name.lstrip("-"), text) and text.rstrip(")") != name:
            value = value.replace(name + sign + text, name + sign + REDACTED)
    return value
