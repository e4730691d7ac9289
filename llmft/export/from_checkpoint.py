"""Exports a checkpoint in one CPU process, which needs the model that the run started from only to merge an adapter."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedModel

from llmft.checkpoint.load import Checkpoint
from llmft.checkpoint.manifest import MODEL_FILES
from llmft.checkpoint.training_state import require_same_weights, saved_weights
from llmft.export.adapter import write_adapter
from llmft.export.base_model import find_source, rebuild_model, stored_kind, stored_weights
from llmft.export.folder import ADAPTER_MARK, MODEL_MARK, ExportFolder
from llmft.export.model_card import ModelCard
from llmft.export.model_files import GENERATION, ModelFiles
from llmft.export.settings_files import editing
from llmft.export.weights import SHARD_BYTES, Precision, Target, write_export
from llmft.hardware.precision import PRECISIONS
from llmft.model.loading.source_files import named_dtype
from llmft.model.loading.ties import tie
from llmft.model.loading.towers import drop_towers
from llmft.model.loading.weights import empty_model
from llmft.model.lora.adapter import adapter_of
from llmft.model.lora.merging import merged_weight
from llmft.runtime import ConfigError, explained, muted, say
from llmft.runtime.hub import loading_errors
from llmft.runtime.scratch import scratch_folder
from llmft.storage.folders import copy_files


def export_checkpoint(
    checkpoint: Checkpoint,
    destination: ExportFolder,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
    shard_bytes: int = SHARD_BYTES,
    merge_adapter: bool | None = None,
    base: str | None = None,
) -> None:
    """`dtype` and `merge_adapter` default to the run's own. `base` is where the run's source is now."""
    state, is_adapter = checkpoint.state, "base" in checkpoint.state
    merges = state["identity"].get("export.merge_adapter", True) if merge_adapter is None else merge_adapter
    if not is_adapter and (not merges or (base is not None and state.get("follows_source"))):
        option = "--no-merge-adapter" if base is None else "--base"
        raise ConfigError(f"{option}: {checkpoint} holds a whole model and no adapter; leave the option out.")
    # The checkpoint names weights from llmft's wrapper, which holds the transformers model as `model`.
    saved = {
        name.removeprefix("model."): state["weights"][name] for name in state["weights"] if name.startswith("model.")
    }
    files = _stored_files(checkpoint)
    if not state.get("follows_source"):
        files = _from_the_source(checkpoint, files, base, trust_remote_code, must=base is not None and merges)
    card = ModelCard(state["identity"], state.get("origin"))
    add_card = functools.partial(card.write, kind=stored_kind(checkpoint), step=checkpoint.step, is_adapter=not merges)
    target = Target(destination, files, _precision(state, dtype, merges), add_card)

    def read(name: str) -> torch.Tensor:
        shape, dtype = checkpoint.layout(saved[name])
        checkpoint.read_into({saved[name]: (tensor := torch.empty(shape, dtype=dtype))})
        return tensor

    if not is_adapter:
        model = _structure(checkpoint, files.folder, trust_remote_code)
        _tie_as_saved(model, saved)
        require_same_weights(checkpoint, saved, model.state_dict(keep_vars=True))
        write_export(model, read, target, shard_bytes)
    elif merges:
        source = find_source(checkpoint, base, trust_remote_code)
        model = rebuild_model(checkpoint, source)
        adapter, trained = adapter_of(model), saved_weights(model)
        assert adapter is not None
        require_same_weights(checkpoint, saved, trained)
        checkpoint.read_into({saved[name]: weight for name, weight in trained.items()})
        files.weights = ModelFiles.of(model, stored_kind(checkpoint), None, source).weights
        write_export(
            adapter.merged_structure, lambda name: merged_weight(model, name, torch.detach), target, shard_bytes
        )
    else:
        if base is not None:
            with editing(files.folder / ADAPTER_MARK) as settings:
                settings |= {"base_model_name_or_path": base} | ({"revision": None} if Path(base).is_dir() else {})
        write_adapter(saved, read, target)


def _precision(state: dict[str, Any], dtype: torch.dtype | None, merges: bool) -> Precision:
    identity = state["identity"]
    is_auto = dtype is None and identity.get("export.dtype", "auto") == "auto"
    computed_in = (
        named_dtype(name) if (name := state.get("compute_dtype")) else PRECISIONS.get(identity.get("precision"))
    )
    return Precision.of_export(
        dtype or named_dtype(state["export_dtype"]), is_auto, computed_in, "base" in state, merges
    )


def _stored_files(checkpoint: Checkpoint) -> ModelFiles:
    folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
    copy_files(
        {name: checkpoint.file(name) for name in checkpoint.names() if name.startswith(f"{MODEL_FILES}/")}, folder
    )
    return ModelFiles.read(folder / MODEL_FILES)


def _from_the_source(
    checkpoint: Checkpoint, stored: ModelFiles, base: str | None, trust_remote_code: bool, must: bool
) -> ModelFiles:
    """For a checkpoint that holds its config and tokenizer as transformers saves them, and nothing of its source's."""
    try:
        source = find_source(checkpoint, base, trust_remote_code)
        model, tokenizer = _structure(checkpoint, stored.folder, trust_remote_code), None
        with loading_errors(str(checkpoint), str(stored.folder)), muted("transformers"):
            if (stored.folder / GENERATION).exists():
                model.generation_config = GenerationConfig.from_pretrained(stored.folder)
            if (stored.folder / "tokenizer_config.json").exists():
                tokenizer = AutoTokenizer.from_pretrained(stored.folder, trust_remote_code=trust_remote_code)
                tokenizer.name_or_path = source.pretrained_model_name_or_path
        files = ModelFiles.of(model, stored_kind(checkpoint), tokenizer, source)
    except ConfigError:
        if must:
            raise
        say(
            f"{checkpoint} lacks its source's own files, so the export has only the trained model, as transformers "
            "saves it. For its towers, processor and licence too, name the model that the run started from with --base."
        )
        return stored
    if (stored.folder / ADAPTER_MARK).exists():
        copy_files({ADAPTER_MARK: stored.folder / ADAPTER_MARK}, files.folder)
    return files


def _tie_as_saved(model: PreTrainedModel, saved: dict[str, str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tied: dict[str, list[str]] = {}
    for name in filter(parameters.__contains__, saved):
        tied.setdefault(saved[name], []).append(name)
    tie(model, list(tied.values()))


def _structure(checkpoint: Checkpoint, files: Path, trust_remote_code: bool) -> PreTrainedModel:
    """The model without weights."""
    if (
        "auto_map" in json.loads((files / MODEL_MARK).read_bytes())
        and any(files.glob("*.py"))
        and not trust_remote_code
    ):
        raise ConfigError(
            f"{checkpoint} brings the model's own code in {MODEL_FILES}/; read it, then add --trust-remote-code."
        )
    fix = f"use transformers {checkpoint.state['versions']['transformers']}, which saved it"
    with (
        explained(f"cannot build the model of {checkpoint}", fix, (ValueError, KeyError, TypeError)),
        muted("transformers"),
    ):
        architecture = AutoConfig.from_pretrained(files, trust_remote_code=trust_remote_code)
        # A config can name kernels on the hub, which are code too.
        model = empty_model(architecture, stored_kind(checkpoint), trust_remote_code, attn_implementation="eager")
    if "base" not in checkpoint.state:
        drop_towers(model, stored_weights(checkpoint))
    return model
