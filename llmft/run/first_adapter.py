"""The adapter that a run starts from: where its files are, and what they say of `model.peft_config`."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
from transformers.utils import cached_file

from llmft.checkpoint.tree import Tensors
from llmft.config import Config
from llmft.config.adapter import KEY, TYPES, check_adapter, lora_settings
from llmft.config.run_files import CHECKPOINTS, EXPORT
from llmft.export.folder import ADAPTER_MARK, ADAPTER_WEIGHTS, MODEL_MARK, OVERRIDES, overrides_in
from llmft.export.from_checkpoint import export_checkpoint
from llmft.model.loading.architecture import SOURCE_KEY
from llmft.model.loading.source_files import mapped_tensors
from llmft.parallel import ranks
from llmft.run.identity import FIRST_ADAPTER
from llmft.run.result import on_this_machine, result_checkpoint, scratch_export
from llmft.runtime import ConfigError, explained
from llmft.runtime.hub import loading_errors
from llmft.storage import open_storage
from llmft.storage.folders import storage_errors

_WEIGHT_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")
_FIX = "name a peft adapter's folder or hub name, or the save_folder of a run that trained one"
# With another value, the same weights would be another model.
_DEFINING = ("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")
_WITHOUT_EFFECT = (
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "eva_config",
)
# The new run's objective decides these.
_OF_THE_HEAD = ("id2label", "label2id", "problem_type")
_KEEPING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def take_adapter_as_model(config: Config) -> None:
    """If the model that `config` names is an adapter, its base becomes the model, and the run starts from it."""
    model, name = config.model, config.model.pretrained_model_name_or_path
    if _file(name, MODEL_MARK, model.revision) or (path := _file(name, ADAPTER_MARK, model.revision)) is None:
        return
    if model.pretrained_lora_id_or_path is not None:
        raise ConfigError(f"{SOURCE_KEY}: {name} is an adapter, and {FIRST_ADAPTER} is another; name a whole model.")
    if not (base := (settings := _read_settings(path.parent)).get("base_model_name_or_path")):
        raise ConfigError(f"{SOURCE_KEY}: the adapter {name} names no base; name that here, and it in {FIRST_ADAPTER}.")
    config.first_adapter = path.parent if model.revision else None
    own = {"pretrained_model_name_or_path": base, "revision": settings.get("revision")}
    config.model = dataclasses.replace(model, pretrained_lora_id_or_path=name, **own)


def find_first_adapter(config: Config) -> None:
    """Every rank must call this. It sets `first_adapter`, and completes `model.peft_config` and the overrides."""
    if (name := config.model.pretrained_lora_id_or_path) is None:
        return check_adapter(config)
    # The cache keeps each commit in a folder of that name.
    commit = config.first_adapter.name if config.first_adapter else config.commits.get(name)
    config.first_adapter = folder = _local_folder(name, commit, config.model.trust_remote_code)
    with ranks.together():
        own, given = _settings_of(folder), lora_settings(config.model.peft_config or {})
        defaults = vars(peft.LoraConfig())
        for key in _DEFINING:
            if key in given and given[key] != (value := own.get(key, defaults[key])):
                raise ConfigError(
                    f"{KEY}.{key}: {name} was trained with {json.dumps(value)}; set that, or remove the key."
                )
        overrides = {key: value for key, value in overrides_in(folder).items() if key not in _OF_THE_HEAD}
        overrides |= config.model.config_overrides
        config.model = dataclasses.replace(config.model, peft_config=own | given, config_overrides=overrides)
        check_adapter(config)


def first_weights(folder: Path) -> Tensors:
    """By `short_name`."""
    with explained(f"{FIRST_ADAPTER}: cannot read the adapter's weights in {folder}", _FIX):
        stored = mapped_tensors(_weights_file(folder))
    # peft stores an embedding's or a head's wrapper whole, once tokens have been added.
    names = (name for name in stored if not re.search(r"\.(original_module|modules_to_save)\.|\.default$", name))
    return {short_name(name).replace(".token_adapter.base_layer.", "."): stored[name] for name in names}


def rows_in(folder: Path, layers: Iterable[str]) -> int:
    """The most that the adapter brings of any of these layers' weights, or 0."""
    weights, ends = first_weights(folder), ("weight", "base_layer.weight")
    return max((len(weights.get(short_name(f"{layer}.{end}"), ())) for layer in layers for end in ends), default=0)


def has_a_score_head(folder: Path | None) -> bool:
    return folder is not None and _read_settings(folder).get("task_type") == "SEQ_CLS"


def first_adapter_fingerprint(folder: Path) -> str:
    with _weights_file(folder).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_name(name: str) -> str:
    """The same in a text model and in the class that has the towers too."""
    return re.sub(r"^((base_model|model|language_model)\.)+", "", name)


def _local_folder(name: str, commit: str | None, trust_remote_code: bool) -> Path:
    if not name.startswith("s3://") and not Path(name).exists():
        with ranks.together(), loading_errors(FIRST_ADAPTER, name):
            for file in (*_WEIGHT_FILES, OVERRIDES, "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"):
                _file(name, file, commit)
            return Path(str(cached_file(name, ADAPTER_MARK, revision=commit))).parent
    storage = open_storage(name)
    with ranks.together(), storage_errors(ConfigError, f"{FIRST_ADAPTER}: cannot read {name}", _FIX):
        names = storage.names()
        exported = storage / EXPORT if EXPORT in names and CHECKPOINTS not in names else storage
        folder = on_this_machine(exported) if ADAPTER_MARK in exported.names() else None
        if folder is None and MODEL_MARK in exported.names():
            raise ConfigError(f"{FIRST_ADAPTER}: {exported} is a whole model; name it in {SOURCE_KEY}, or {_FIX}.")
    if not ranks.largest(folder is None):
        return Path(str(folder))
    if "base" not in (checkpoint := result_checkpoint(name, FIRST_ADAPTER)).state:
        raise ConfigError(f"{FIRST_ADAPTER}: {checkpoint} holds a whole model; name its export in {SOURCE_KEY}.")
    export_checkpoint(checkpoint, export := scratch_export(), None, trust_remote_code, merge_adapter=False)
    return on_this_machine(export.storage)


def _settings_of(folder: Path) -> dict[str, Any]:
    stored, defaults = _read_settings(folder), vars(peft.LoraConfig())
    if stored.get("peft_type") != "LORA":
        raise ConfigError(f"{FIRST_ADAPTER}: it is of the type {stored.get('peft_type')}; name a LoRA adapter.")
    keeps_the_base = stored.pop("init_lora_weights", True) in _KEEPING_THE_BASE
    lacking = [
        key
        for key in stored
        if key not in (*TYPES, *_WITHOUT_EFFECT) and stored[key] not in (defaults.get(key), None, False, {})
    ]
    if lacking := lacking + ["init_lora_weights"] * (not keeps_the_base):
        raise ConfigError(
            f"{FIRST_ADAPTER}: llmft does not support its {lacking[0]}; merge it with peft, "
            f"and name that in {SOURCE_KEY}."
        )
    settings = {key: value for key, value in stored.items() if key in TYPES and value not in (None, defaults[key])}
    # An adapter of a causal model may go on in one that scores.
    settings.pop("task_type", None)
    # Stacked experts get an adapter only if they had one.
    settings = {"peft_type": "LORA", "target_parameters": []} | settings
    # peft writes sets, in any order.
    settings |= {
        key: sorted(value)
        for key in ("target_modules", "exclude_modules")
        if isinstance(value := settings.get(key), list)
    }
    return settings | (_for_the_text_model(folder, settings) if _has_towers(folder) else {})


def _has_towers(folder: Path) -> bool:
    return any("language_model." in name for name in mapped_tensors(_weights_file(folder)))


def _for_the_text_model(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in mapped_tensors(_weights_file(folder)) if "language_model." in name or "lm_head" in name]
    lists = {
        key: sorted(set(map(short_name, settings.get(key, ())))) for key in ("target_parameters", "modules_to_save")
    }
    experts = tuple(name.rpartition(".")[0] for name in lists["target_parameters"])
    layers = {short_name(name).partition(".lora_")[0] for name in names if ".lora_" in name}
    lists["target_modules"] = sorted(name for name in layers if not name.removesuffix(".base_layer").endswith(experts))
    by_name = {
        key: {short_name(name): value for name, value in settings[key].items()}
        for key in ("rank_pattern", "alpha_pattern", "trainable_token_indices")
        if isinstance(settings.get(key), dict)
    }
    return lists | by_name | dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"])


def _read_settings(folder: Path) -> dict[str, Any]:
    with explained(f"{FIRST_ADAPTER}: cannot read {folder / ADAPTER_MARK}", _FIX, (OSError, ValueError, TypeError)):
        return dict(json.loads((folder / ADAPTER_MARK).read_bytes()))


def _weights_file(folder: Path) -> Path:
    if (path := next(filter(Path.exists, map(folder.joinpath, _WEIGHT_FILES)), None)) is None:
        raise ConfigError(f"{FIRST_ADAPTER}: {folder} has no {ADAPTER_WEIGHTS}; {_FIX}.")
    return path


def _file(name: str, file: str, revision: str | None) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        if path := cached_file(name, file, revision=revision):
            return Path(path)
    return None
