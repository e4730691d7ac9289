"""The export's README.md: what the model was made from, on which data, and how."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from llmft.config import Config, DatasetConfig
from llmft.config.dump import by_label, dump_config
from llmft.config.schema import SourceConfig
from llmft.kinds import Kind
from llmft.runtime import redacted

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# As an hf_name, these read the user's own files.
_FILE_READERS = ("arrow", "csv", "json", "pandas", "parquet", "text", "webdataset")
_SETTINGS = ("max_duration", "global_train_batch_size", "seed", "precision")
_SECTIONS = ("objective.", "optimizer.", "scheduler.", "algorithms.", "model.peft_config.", "model.quantization")

Origin = dict[str, Any]


def describe_origin(config: Config) -> Origin:
    """JSON values for a checkpoint, whose identity has only checksums of the models and the data."""
    values, model = dump_config(config), config.model
    sources = _sources_of(config.train_loader.dataset)
    origin = {
        "name": config.run_name,
        "base": model.pretrained_model_name_or_path,
        "revision": model.revision,
        "is_pretrained": model.pretrained,
        "is_on_hub": _is_hub_name(model.pretrained_model_name_or_path),
        "load_path": config.load_path,
        "hub_datasets": sorted(
            {name for source in sources if _is_hub_name(name := source.hf_name or "") and name not in _FILE_READERS}
        ),
        "data": {key: _what_is_set(by_label(values)[key]["dataset"]) for key in config.loaders()},
        "settings": _what_is_set(
            {
                "max_seq_len": config.max_seq_len,
                "model.config_overrides": model.config_overrides,
                "model.pretrained_lora_id_or_path": model.pretrained_lora_id_or_path,
                **{f"objective.{key}": values["objective"].get(key) for key in ("reference", "teacher")},
                "tokenizer.name": config.tokenizer.name,
                "tokenizer.add_tokens": config.tokenizer.add_tokens,
                "tokenizer.chat_template_kwargs": config.tokenizer.chat_template_kwargs,
            }
        ),
    }
    return redacted(origin)


@dataclass(frozen=True)
class ModelCard:
    identity: dict[str, Any]
    origin: Origin | None
    """None for a checkpoint that does not record it."""

    def write(self, folder: Path, kind: Kind, step: int, is_adapter: bool) -> None:
        origin = self.origin or {}
        settings = {key: value for key, value in self.identity.items() if key in _SETTINGS or key.startswith(_SECTIONS)}
        parts = [
            f"---\n{_yaml(self._front_matter(kind, is_adapter))}---",
            f"# {_code(origin['name']) if origin.get('name') else 'A fine-tuned model'}",
            self._summary(step, is_adapter),
            "## Data",
            _block(origin["data"]) if "data" in origin else "The checkpoint does not name its data.",
            "## Settings",
            _block(redacted(settings | origin.get("settings", {}))),
        ]
        (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")

    def _front_matter(self, kind: Kind, is_adapter: bool) -> dict[str, Any]:
        origin = self.origin or {}
        # The hub refuses a card whose base or dataset is a path.
        has_base = origin.get("is_on_hub") and origin.get("is_pretrained")
        return _what_is_set(
            {
                "library_name": "peft" if is_adapter else "transformers",
                "pipeline_tag": kind.pipeline_tag,
                "base_model": origin["base"] if has_base else None,
                "base_model_relation": ("adapter" if is_adapter else "finetune") if has_base else None,
                "datasets": origin.get("hub_datasets"),
                "tags": ["llmft", *(["lora"] if self._has_adapter() else [])],
            }
        )

    def _summary(self, step: int, is_adapter: bool) -> str:
        origin = self.origin or {}
        base = _code(origin["base"]) if "base" in origin else "a model that the checkpoint does not name"
        base += f" at {_code(origin['revision'])}" if origin.get("revision") else ""
        if not origin.get("is_pretrained", True):
            base = f"random weights in the architecture of {base}"
        what = "A LoRA adapter" if is_adapter else "A model with LoRA merged in" if self._has_adapter() else "A model"
        through = f", by way of the checkpoint {_code(origin['load_path'])}" if origin.get("load_path") else ""
        return f"{what}, trained with llmft for {step:,} step{'s' * (step != 1)} from {base}{through}."

    def _has_adapter(self) -> bool:
        return any(key.startswith("model.peft_config.") for key in self.identity)


def _sources_of(dataset: DatasetConfig) -> list[SourceConfig]:
    return [dataset.of_stream(name) for name in dataset.streams] if dataset.streams else [dataset]


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not os.path.exists(name)


def _what_is_set(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: _what_is_set(value) if isinstance(value, dict) else value for key, value in values.items()}
    return {key: value for key, value in kept.items() if value not in (None, {}, [])}


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=2**31)


def _block(values: dict[str, Any]) -> str:
    text = _yaml(values)
    fence = _backticks_around(text, least=3)
    return f"{fence}yaml\n{text}{fence}"


def _code(text: str) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    fence, gap = _backticks_around(text, least=1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _backticks_around(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
