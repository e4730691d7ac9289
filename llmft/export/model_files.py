"""All of an export but the trained weights: its source's own files, with only what training has changed."""

import copy
import dataclasses
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import torch
from transformers import GenerationConfig, PretrainedConfig
from transformers.dynamic_module_utils import custom_object_save, get_relative_import_files

from llmft.config import ModelConfig
from llmft.export.folder import ADAPTER_MARK, MODEL_MARK, OVERRIDES
from llmft.export.settings_files import Values, carry_changes, editing
from llmft.export.source_weights import SourceWeights
from llmft.export.tokenizer_files import write_tokenizer
from llmft.kinds import Kind, usual_kind
from llmft.model.loading.architecture import SOURCE_KEY, load_architecture, with_overrides
from llmft.model.loading.quantized import DECODED_DTYPE, forget_quantization, quantization_of
from llmft.model.loading.source_files import files_like, mapped_tensors, usual_dtype, weight_files
from llmft.model.loading.towers import names_in_the_whole_model
from llmft.model.lora.adapter import adapter_of
from llmft.runtime import muted
from llmft.runtime.hub import loading_errors
from llmft.runtime.scratch import scratch_folder
from llmft.storage.folders import copy_files, files_in

GENERATION = "generation_config.json"
# By name, since a model's folder may hold anything else: stale weights, data, a trainer's state.
CARRIED = (
    MODEL_MARK,
    GENERATION,
    "*processor*.json",
    "licen[cs]e*",
    "*_licen[cs]e*",
    "copying*",
    "notice*",
    "*policy*.md",
)
_CLASS_IN_A_MODULE = re.compile(r'"(\w+)\.\w+"')
_NOTES, _PREFIXES = "source", "prefixes.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")
_BOOKKEEPING = (*_DTYPE_KEYS, "architectures", "auto_map", "transformers_version")


@dataclasses.dataclass
class ModelFiles:
    """A checkpoint keeps `folder`, so that it exports without the source."""

    folder: Path
    weights: SourceWeights | None
    """None if the model does not start from the source's weights, or is of another kind."""
    source_dtype: torch.dtype | None = None

    @classmethod
    def of(
        cls, model: Any, kind: Kind, tokenizer: Any, source: ModelConfig | None, stop_token_ids: Collection[int] = ()
    ) -> Self:
        """`model` is a transformers model, perhaps with an adapter."""
        files, adapter = cls(Path(tempfile.mkdtemp(dir=scratch_folder())), None), adapter_of(model)
        plain = model if adapter is None else adapter.merged_structure
        with muted("transformers"):
            frozen_dtype = torch.float32 if adapter is None else adapter.frozen_dtype
            if source is None or not files._follow(plain, kind, source, frozen_dtype):
                _save_config(plain, files.folder)
            if tokenizer is not None:
                write_tokenizer(tokenizer, files.folder)
            if (generation := getattr(model, "generation_config", None)) is not None:
                _edit_generation(files.folder, generation, plain.config, stop_token_ids)
        if adapter is not None:
            dataclasses.replace(adapter.config, inference_mode=True).save_pretrained(str(files.folder))
        if source is not None and source.config_overrides:
            (files.folder / OVERRIDES).write_text(json.dumps(source.config_overrides, indent=2) + "\n")
        return files

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(folder, SourceWeights.read(folder / _NOTES))

    @property
    def prefixes(self) -> dict[str, str]:
        """For a model that is the text part of its source, how its names start there."""
        return json.loads(path.read_bytes()) if (path := self.folder / _NOTES / _PREFIXES).exists() else {}

    def stand_alone(self) -> None:
        """Add to `folder` what a whole model's export needs of the source's weights."""
        if self.weights is not None:
            self.weights.write(self.folder / _NOTES)

    def copy_to(self, folder: Path, is_adapter: bool) -> None:
        # With the base's config, transformers would look for the base's weights beside an adapter too.
        left_out = (f"{_NOTES}/", *([MODEL_MARK] if is_adapter else [ADAPTER_MARK, OVERRIDES]))
        copy_files(
            {name: path for name, path in files_in(self.folder).items() if not name.startswith(left_out)}, folder
        )

    def _follow(self, model: Any, kind: Kind, source: ModelConfig, frozen_dtype: torch.dtype) -> bool:
        """Whether the source's config describes the model."""
        name, architecture = source.pretrained_model_name_or_path, load_architecture(source)
        with loading_errors(SOURCE_KEY, name):
            copy_files(files_like(CARRIED, name, revision=source.revision), self.folder)
            copy_files(_own_code(self.folder, source), self.folder)
            stored = {file: mapped_tensors(file) for file in weight_files(source, download=False) if source.pretrained}
        if stored:
            self.source_dtype = usual_dtype(tensor for tensors in stored.values() for tensor in tensors.values())
        if quantization := quantization_of(architecture):
            self.source_dtype = DECODED_DTYPE
        weights = stored if kind is usual_kind(architecture) else {}
        is_part = type(model.config) is not type(architecture)
        text = architecture.get_text_config() if is_part else architecture
        if type(model.config) is not type(text) or (is_part and not weights):
            return False

        with editing(self.folder / MODEL_MARK) as values:
            as_stored = architecture
            if source.config_overrides:
                as_stored = load_architecture(dataclasses.replace(source, config_overrides={}))
                overridden = with_overrides(copy.deepcopy(values), source.config_overrides, as_stored)
                values.clear()
                values |= copy.deepcopy(overridden)
            _carry_config(values, architecture, text, model.config)
            forget_quantization(values)
            if not weights:
                values["architectures"] = [type(model).__name__]
        if weights:
            self.weights = SourceWeights.of(
                model, weights, frozen_dtype, _is_cut(as_stored, model.config), quantization
            )
        if is_part:
            (self.folder / _NOTES).mkdir()
            (self.folder / _NOTES / _PREFIXES).write_text(json.dumps(names_in_the_whole_model(model, architecture)))
        return True


def state_dtype(folder: Path, dtype: torch.dtype) -> None:
    """Have the config name the weights' type. One that named another would have them rounded as they load."""

    def replace(values: Values) -> None:
        values |= {key: name for key in _DTYPE_KEYS if isinstance(values.get(key), str)}
        for part in filter(lambda value: isinstance(value, dict), values.values()):
            replace(part)

    name = str(dtype).removeprefix("torch.")
    with editing(folder / MODEL_MARK) as values:
        stated = {values[key] for key in _DTYPE_KEYS if values.get(key)}
        if stated != {name}:
            replace(values)
            # Both generations of transformers read the older spelling.
            values |= {} if stated else {"dtype" if "dtype" in values else "torch_dtype": name}


def _own_code(folder: Path, source: ModelConfig) -> dict[str, Path]:
    """The modules that the settings in `folder` name, and those that they import. Other scripts may hold anything."""
    settings = (path.read_text(errors="replace") for path in folder.glob("*.json"))
    if not (names := {name for text in settings if '"auto_map"' in text for name in _CLASS_IN_A_MODULE.findall(text)}):
        return {}
    files = files_like(["*.py"], source.pretrained_model_name_or_path, revision=source.revision)
    named = [str(files[f"{name}.py"]) for name in names if f"{name}.py" in files]
    needed = {Path(path).name for module in named for path in [module, *get_relative_import_files(module)]}
    return {name: files[name] for name in files.keys() & needed}


def _is_cut(stored: PretrainedConfig, now: PretrainedConfig) -> bool:
    """Whether the run has fewer layers or experts than its source."""
    before, after = (config.get_text_config().to_dict() for config in (stored, now))
    counts = (
        key for key in after if re.search("layer|expert", key) and type(after[key]) is type(before.get(key)) is int
    )
    return any(after[key] < before[key] for key in counts)


def _carry_config(values: Values, whole: PretrainedConfig, first: PretrainedConfig, now: PretrainedConfig) -> None:
    """`first` is the part of `whole` that the model was built from."""
    before, after = (json.loads(config.to_json_string(use_diff=False)) for config in (first, now))
    key = next((key for key in whole.sub_configs if getattr(whole, key) is first), None)
    carry_changes(values if key is None else values.setdefault(key, {}), before, after, _BOOKKEEPING)
    if before.get("tie_word_embeddings") != after.get("tie_word_embeddings"):
        values["tie_word_embeddings"] = after.get("tie_word_embeddings")


def _save_config(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if type(model).__module__.startswith("transformers_modules."):
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)


def _edit_generation(folder: Path, now: GenerationConfig, config: Any, stop_token_ids: Collection[int]) -> None:
    """Not through `save_pretrained`, which refuses settings that load, such as a temperature without sampling."""
    after = json.loads(now.to_json_string())
    known = [now.eos_token_id] if isinstance(now.eos_token_id, int) else list(now.eos_token_id or [])
    if added := sorted(set(stop_token_ids) - set(known)):
        after["eos_token_id"] = known + added
    had_one = (folder / GENERATION).exists()
    try:
        json.loads((folder / GENERATION).read_bytes())
    except (FileNotFoundError, ValueError):
        # transformers takes one that it cannot read for none.
        (folder / GENERATION).unlink(missing_ok=True)
    with editing(folder / GENERATION) as values:
        first = (
            GenerationConfig.from_dict(copy.deepcopy(values)) if values else GenerationConfig.from_model_config(config)
        )
        before = json.loads(first.to_json_string())
        if values:
            carry_changes(values, before, after, _BOOKKEEPING)
        elif before != after or had_one:
            values |= after
