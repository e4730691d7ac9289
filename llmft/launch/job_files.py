"""What the files that we write for a scheduler have in common: a safe name, no secret, and a mark."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from llmft.config import Config
from llmft.runtime import ConfigError, explained
from llmft.runtime.redaction import SHORTEST_SECRET, is_secret, looks_secret

MARK = "# Written by `llmft launch`, which replaces this file while this line is in it."


def job_name(config: Config) -> str:
    return re.sub(r"[^a-z0-9]+", "-", str(config.run_name).lower())[:40].strip("-") or "llmft"


def write_job_file(path: Path, text: str) -> None:
    with explained(f"cannot write {path}", "launch from a folder that you can write to", OSError):
        if path.exists() and MARK.encode() not in path.read_bytes():
            raise ConfigError(f"{path} is not llmft's own and would be overwritten; move it, or set another run_name.")
        path.write_text(text, encoding="utf-8", errors="surrogateescape")


def refuse_secrets(values: Mapping[str, Any], config: Config) -> None:
    """`values` are about to be saved, by their keys. A secret may stand under an innocent one, as in `variables`."""
    known = [(key, str(value)) for key, value in _leaves(dataclasses.asdict(config))]
    known += [(name, value) for name, value in os.environ.items() if len(value) >= SHORTEST_SECRET]
    secrets = [value for key, value in known if value and _holds_secret(key, value)]
    for key, value in _leaves(values):
        text = str(value)
        is_written_out = "${" not in text and text not in ("", "null") and _holds_secret(key, text)
        if is_written_out or any(re.search(rf"(?<!\w){re.escape(secret)}(?!\w)", text) for secret in secrets):
            raise ConfigError(
                f"{key}: this secret would be saved in the job's file; put it in an environment variable, and write "
                "${oc.env:NAME} in its place."
            )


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
