"""Resolves `${...}` within limits on depth and size, and notes which values come from the environment."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationKeyError, OmegaConfBaseException

from llmft.runtime import ConfigError, first_line

MOST_LEVELS, MOST_VALUES, MOST_CHARACTERS = 32, 10_000, 1_000_000
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep, or holds itself; flatten it."
TOO_LARGE = f"it expands to more than {MOST_VALUES:,} values or {MOST_CHARACTERS:,} characters; make it smaller."
_RESOLVER = "llmft.value"

Place = tuple[Any, ...]


@dataclass(frozen=True)
class Reference:
    """A value whose text has `${...}` in it."""

    text: str
    value: Any
    reads_environment: bool


def resolve(tree: DictConfig) -> tuple[dict[str, Any], dict[Place, Reference]]:
    """The plain values, and the references among them. It uses `tree` up."""
    resolution = _Resolution(tree)
    OmegaConf.register_resolver(_RESOLVER, resolution.value_of, replace=True)
    try:
        return resolution.plain(tree, ()), resolution.references
    finally:
        OmegaConf.clear_resolver(_RESOLVER)


def explained(error: OmegaConfBaseException, key: str | None = None) -> ConfigError:
    fix = "define it in the file" if isinstance(error, InterpolationKeyError) else "mend or set this value"
    if isinstance(error, InterpolationKeyError | GrammarParseError):
        fix += r", or write \${ for a plain ${"
    return ConfigError(f"{key or error.full_key or 'config'}: {first_line(error)}; {fix}.")


class _Resolution:
    """OmegaConf sets no limits, so each reference is swapped for a call of `value_of`, which counts."""

    def __init__(self, tree: DictConfig):
        self.references: dict[Place, Reference] = {}
        self._texts = list(_interpolations(tree, OmegaConf.to_container(tree)))
        for number, (parent, key, _) in enumerate(self._texts):
            parent[key] = f"${{{_RESOLVER}:{number}}}"
        self._values = self._characters = 0
        self._open: list[int] = []
        self._read: list[str] = []
        self._problem: str | None = None
        self._known: dict[int, tuple[Any, int, list[str]]] = {}

    def plain(self, section: Any, place: Place) -> Any:
        values = {}
        for key in section.keys() if isinstance(section, DictConfig) else range(len(section)):
            self._read = []
            try:
                value = section[key]
                self._count(value, len(place) + 1)
            except (OmegaConfBaseException, OverflowError) as error:
                name = ".".join(map(str, (*place, key)[:4]))
                if isinstance(error, OverflowError) or self._problem:
                    raise ConfigError(f"{name}: {self._problem}") from None
                raise explained(error, ".".join(map(str, (*place, key)))) from None
            read = self._read
            values[key] = self.plain(value, (*place, key)) if isinstance(value, Container) else value
            if read:
                self.references[*place, key] = Reference(read[0], values[key], any("oc.env" in text for text in read))
        return values if isinstance(section, DictConfig) else list(values.values())

    def value_of(self, number: int) -> Any:
        """Each text is resolved once, which takes milliseconds, but counts wherever it is used."""
        if number in self._known:
            value, values, read = self._known[number]
            self._values, self._read = self._values + values, self._read + read
            self._count(value if isinstance(value, str) else repr(value), 0)
            return value
        parent, key, text = self._texts[number]
        values_before, read_before = self._values, len(self._read)
        self._read.append(text)
        # In its own place, since a reference may be relative.
        parent[key] = text
        self._open.append(number)
        try:
            self._count(None, len(self._open))
            value = parent[key]
            self._count(value if isinstance(value, str) else repr(value), 0)
            self._known[number] = value, self._values - values_before, self._read[read_before:]
            return value
        finally:
            self._open.pop()
            parent[key] = f"${{{_RESOLVER}:{number}}}"

    def _count(self, value: Any, depth: int) -> None:
        self._values += depth > 0
        self._characters += len(value) if isinstance(value, str) else 0
        if depth > MOST_LEVELS:
            self._problem = TOO_DEEP
        elif self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            self._problem = TOO_LARGE
        if self._problem:
            raise OverflowError


def _interpolations(section: DictConfig | ListConfig, values: Any) -> Iterator[tuple[Any, Any, str]]:
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        if isinstance(value, dict | list):
            yield from _interpolations(section[key], value)
        elif isinstance(value, str) and "${" in value:
            yield section, key, value
