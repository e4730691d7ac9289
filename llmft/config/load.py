"""Reads a YAML file, applies `key=value` overrides and resolves `${...}`."""

import codecs
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from llmft.config import foundry
from llmft.config.convert import convert
from llmft.config.schema import Config
from llmft.config.validate import validate
from llmft.errors import ConfigError, first_line


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """The checked config of a YAML file or a mapping. Raises `ConfigError` at the first fault."""
    try:
        tree = OmegaConf.create(dict(source)) if isinstance(source, Mapping) else read_yaml(Path(source))
        for number, override in enumerate(overrides, start=1):
            _apply(override, number, tree)
        values = cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        fix = "define it in the file" if isinstance(error, InterpolationKeyError) else "mend or set this value"
        raise ConfigError(f"{error.full_key or 'config'}: {first_line(error)}; {fix}.") from None
    notices = foundry.adopt(values) if foundry.is_from_foundry(values) else []
    config = convert(values, Config)
    config.notices = notices
    validate(config)
    return config


def read_yaml(path: Path) -> DictConfig:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}; name a YAML file, or make one with `llmft init DIR`.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8; save it with that encoding.") from None
    try:
        if not isinstance(yaml.compose(text), yaml.MappingNode):
            raise ConfigError(f"{path}: the file holds no `key: value` lines; `llmft init DIR` writes an example.")
        return cast(DictConfig, OmegaConf.load(io.StringIO(text)))
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}; check the indentation (spaces only) and quotes.") from None
    except (ConfigError, OmegaConfBaseException):
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path}: {first_line(error)}; write plain YAML text, with no tags.") from None


def _apply(override: str, number: int, tree: DictConfig) -> None:
    key, equals, text = override.partition("=")
    if not key or not equals:
        # Not echoed: after a stray space it is a value, perhaps a secret one.
        raise ConfigError(f"override {number}: write key=value with no spaces, such as optimizer.lr=1e-4.")
    try:
        parsed = OmegaConf.from_dotlist([f"value={text}"])
    except (yaml.YAMLError, ValueError):
        raise ConfigError(f"{key}: the override's value is not valid YAML; put it in quotes if it is text.") from None
    value = cast(dict[str, Any], OmegaConf.to_container(parsed))["value"]
    section, _, entry = key.partition(".")
    if value is None and section in ("algorithms", "callbacks", "loggers") and entry in (tree.get(section) or {}):
        del tree[section][entry]
        return
    try:
        # Merging an empty section would change nothing, where the user means to empty it.
        OmegaConf.update(tree, key, value, merge=value != {})
    except (IndexError, TypeError, ValueError):
        raise ConfigError(f"{key}: no such place in the config; join keys with dots, and set a list whole.") from None
