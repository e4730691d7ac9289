"""Write a config, its schema for editors and sample data into a folder, ready to train."""

import argparse
import shlex
from pathlib import Path

from llmft.config.schema import JSON_SCHEMA
from llmft.runtime import ConfigError, explained

_STARTER = Path(__file__).parents[1] / "starter"
_FILES = ("train.yaml", "data/train.jsonl", "data/eval.jsonl")
_SCHEMA = "llmft.schema.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    files = {name: (_STARTER / name).read_bytes() for name in _FILES} | {_SCHEMA: JSON_SCHEMA.read_bytes()}
    files["train.yaml"] = f"# yaml-language-server: $schema={_SCHEMA}\n".encode() + files["train.yaml"]
    for name in files:
        if (folder / name).exists():
            raise ConfigError(f"{folder / name} exists already and would be overwritten; name another folder.")
    with explained(f"cannot write to {folder}", "name another folder", OSError):
        (folder / "data").mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    print(f"Wrote train.yaml and sample data. To train:\n  cd {shlex.quote(str(folder))}\n  llmft train train.yaml")
    return 0
