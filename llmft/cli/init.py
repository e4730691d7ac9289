"""Write a config, its schema for editors and sample data into a folder, ready to train."""

import argparse
import re
import shlex
from pathlib import Path

from llmft.config.schema import JSON_SCHEMA
from llmft.runtime import ConfigError, explained

_STARTER = Path(__file__).parents[1] / "starter"
_DATA = {"sft": "data", "distill": "data", "grpo": "data", "kto": "verdicts", "classify": "classes"}
_DATA |= dict.fromkeys(["dpo", "orpo", "simpo", "reward"], "pairs")
_OWN_KEYS = {
    "distill": "  teacher: HuggingFaceTB/SmolLM2-360M-Instruct  # any model with the same tokenizer\n",
    "grpo": "  rewards: [final_number]  # or your own, as my_module:my_function\n  max_new_tokens: 64\n",
}
_SCHEMA = "llmft.schema.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--objective", choices=_DATA, default="sft", help="default: sft, supervised training")


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    files = {"train.yaml": _config(arguments.objective).encode(), _SCHEMA: JSON_SCHEMA.read_bytes()}
    files |= {f"data/{path.name}": path.read_bytes() for path in (_STARTER / _DATA[arguments.objective]).iterdir()}
    for name in files:
        if (folder / name).exists():
            raise ConfigError(f"{folder / name} exists already and would be overwritten; name another folder.")
    with explained(f"cannot write to {folder}", "name another folder", OSError):
        (folder / "data").mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    print(f"Wrote train.yaml and sample data. To train:\n  cd {shlex.quote(str(folder))}\n  llmft train train.yaml")
    return 0


def _config(objective: str) -> str:
    text = f"# yaml-language-server: $schema={_SCHEMA}\n" + (_STARTER / "train.yaml").read_text(encoding="utf-8")
    if objective != "sft":
        section = f"objective:\n  name: {objective}\n" + _OWN_KEYS.get(objective, "")
        text = text.replace("\n# The sample rows", f"{section}\n# The sample rows")
    if objective in ("dpo", "kto", "simpo"):
        text = re.sub(
            "  lr: .*", "  lr: 1.0e-5  # high, for so few steps; 1e-6 suits longer runs and larger models", text
        )
    return re.sub("samples: .*\n", "", text) if objective in ("reward", "classify") else text
