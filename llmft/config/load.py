"""Reads a YAML file, applies `key=value` overrides and resolves `${...}`."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmft.config import foundry
from llmft.config.convert import convert
from llmft.config.dump import hide_secrets_of
from llmft.config.interpolation import MOST_CHARACTERS, TOO_DEEP, TOO_LARGE, explained, resolve
from llmft.config.schema import USUAL_RATES, Config
from llmft.config.validate import validate
from llmft.runtime import ConfigError, first_line


def load_config(
    source: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), *, trains: bool = True
) -> Config:
    """The checked config of a YAML file or a mapping. Raises `ConfigError` at the first fault.

    Unless it `trains`, it needs no `train_loader` and no `save_folder`."""
    try:
        tree = OmegaConf.create(dict(source)) if isinstance(source, Mapping) else read_yaml(Path(source))
        for number, override in enumerate(overrides, start=1):
            _apply(override, number, tree)
        values, references = resolve(tree)
    except RecursionError:
        raise ConfigError(f"config: {TOO_DEEP}") from None
    except OmegaConfBaseException as error:
        raise explained(error) from None
    hide_secrets_of(values, references)
    try:
        notices = foundry.adopt(values) if foundry.is_from_foundry(values) else []
        config = convert(values if trains else values | {"save_folder": values.get("save_folder") or "eval"}, Config)
        rate, is_built_in = USUAL_RATES.get(config.objective.name), config.optimizer.name.isidentifier()
        if rate and is_built_in and (values.get("optimizer") or {}).get("lr") is None:
            config.optimizer.arguments["lr"] = rate
        config.notices, config.references = notices, references
        validate(config, trains)
    except ConfigError as error:
        message = str(error)
        for reference in references.values():
            if reference.reads_environment and isinstance(reference.value, str):
                message = re.sub(
                    f"([\"']){re.escape(reference.value)}\\1", reference.text.replace("\\", r"\\"), message
                )
        raise ConfigError(message) from None
    return config


def read_yaml(path: Path) -> DictConfig:
    try:
        with path.open("rb") as file:
            # No encoding takes more than four bytes a character.
            data = file.read(4 * MOST_CHARACTERS + 1)
        if len(data) > 4 * MOST_CHARACTERS:
            raise ConfigError(f"{path}: {TOO_LARGE}")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}; name a YAML file, or make one with `llmft init DIR`.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8; save it with that encoding.") from None
    try:
        if not isinstance(yaml.compose(text), yaml.MappingNode):
            raise ConfigError(f"{path}: the file holds no `key: value` lines; `llmft init DIR` writes an example.")
        return cast(DictConfig, OmegaConf.load(io.StringIO(text)))
    except RecursionError:
        raise ConfigError(f"{path}: {TOO_DEEP}") from None
    except yaml.MarkedYAMLError as error:
        if limit := re.search("recursive|expan[ds]", error.problem or ""):
            raise ConfigError(f"{path}: {TOO_DEEP if limit[0] == 'recursive' else TOO_LARGE}") from None
        # PyYAML's own message quotes the line, which may hold a secret.
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "keep one" if "duplicate key" in str(error.problem) else "check the indentation (spaces only) and quotes"
        raise ConfigError(f"{path}{line}: {error.problem}; {fix}.") from None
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
        # Nesting too deep is an error to this parser, and a crash to OmegaConf's faster one.
        yaml.compose(text)
        parsed = OmegaConf.from_dotlist([f"value={text}"])
    except RecursionError:
        raise ConfigError(f"{key}: {TOO_DEEP}") from None
    except OmegaConfBaseException as error:
        raise explained(error, key) from None
    except (yaml.YAMLError, ValueError):
        raise ConfigError(f"{key}: the override's value is not valid YAML; put it in quotes if it is text.") from None
    value = cast(dict[str, Any], OmegaConf.to_container(parsed))["value"]
    section, _, entry = key.partition(".")
    named = (tree.get(section) or {}) if entry and section in ("algorithms", "callbacks", "loggers") else None
    if value is None and isinstance(named, Mapping):
        if entry in named:
            del tree[section][entry]
            return
        # In a file, a name with nothing after it turns that one on.
        if entry.partition(".")[0] not in named:
            raise ConfigError(f"{key}: there is none to remove; check the name, or add one with ={{}}.")
    try:
        # Merging an empty section would change nothing, where the user means to empty it.
        OmegaConf.update(tree, key, value, merge=value != {})
    except (IndexError, TypeError, ValueError):
        raise ConfigError(f"{key}: no such place in the config; join keys with dots, and set a list whole.") from None
