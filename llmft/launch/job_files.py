"""What the files that we write for a scheduler have in common: a safe name, no secret, and a mark."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from llmft.config import Config
from llmft.runtime import ConfigError, explained
from llmft.runtime.redaction import is_secret, looks_secret, suspect_variables

MARK = "# Written by `llmft launch`, which replaces this file while this line is in it."
_USE_A_VARIABLE = "put it in an environment variable, and write ${oc.env:NAME} in its place"
_DEFAULT = re.compile(r"""\$\{oc\.env:[^,{}]*,\s*["']?([^{}]*?)["']?\s*\}""")
_REFERENCE = re.compile(r"\$\{[^{}]*\}")


def job_name(config: Config) -> str:
    return re.sub(r"[^a-z0-9]+", "-", str(config.run_name).lower())[:40].strip("-") or "llmft"


def write_job_file(path: Path, text: str) -> None:
    with explained(f"cannot write {path}", "launch from a folder that you can write to", OSError):
        if path.exists() and MARK.encode() not in path.read_bytes():
            raise ConfigError(f"{path} is not llmft's own and would be overwritten; move it, or set another run_name.")
        path.write_text(text, encoding="utf-8", errors="surrogateescape")


def refuse_secrets(values: Mapping[str, Any], config: Config, fix: str = _USE_A_VARIABLE) -> None:
    """`values` are about to be saved, by their keys. A secret may stand under an innocent one, as in `variables`."""
    known = [(key, str(value)) for key, value in _leaves(dataclasses.asdict(config))]
    known += suspect_variables().items()
    secrets = [value for key, value in known if value and _holds_secret(key, value)]
    for key, value in _leaves(values):
        text = str(value)
        if _is_written_out(key, text) or any(re.search(rf"(?<!\w){re.escape(each)}(?!\w)", text) for each in secrets):
            raise ConfigError(f"{key}: this secret would be saved in the job's file; {fix}.")


def _is_written_out(key: str, text: str) -> bool:
    """As the whole text, as a variable's default, or beside a reference."""
    if "${" not in text:
        return text not in ("", "null") and _holds_secret(key, text)
    is_a_default = any(_is_written_out(key, default) for default in _DEFAULT.findall(text))
    return is_a_default or any(map(looks_secret, _REFERENCE.split(text)))


def _holds_secret(key: str, text: str) -> bool:
    is_switch = text.lower() in ("none", "true", "false")
    return looks_secret(text) or (not is_switch and is_secret(key.rpartition(".")[2], text))


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, key)
    else:
        yield key, value
