"""Write a config and sample data into a folder, ready to train."""

import argparse
import shlex
import shutil
from pathlib import Path

from llmft.errors import ConfigError

_STARTER = Path(__file__).parents[1] / "starter"
_FILES = ("train.yaml", "data/train.jsonl", "data/eval.jsonl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    for name in _FILES:
        if (folder / name).exists():
            raise ConfigError(f"{folder / name} exists already and would be overwritten; name another folder.")
    try:
        (folder / "data").mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            shutil.copyfile(_STARTER / name, folder / name)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder} ({error.strerror}); name another folder.") from None
    print(f"Wrote train.yaml and sample data. To train:\n  cd {shlex.quote(str(folder))}\n  llmft train train.yaml")
    return 0
