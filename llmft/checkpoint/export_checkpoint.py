"""Exports a checkpoint in one CPU process, which needs the model that the run started from only to merge an adapter."""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedModel

from llmft.checkpoint.base_model import rebuild_model, stored_kind
from llmft.checkpoint.export import SHARD_BYTES, Reader, write_export
from llmft.checkpoint.export_adapter import name_base, write_adapter
from llmft.checkpoint.manifest import MODEL_FILES
from llmft.checkpoint.model_card import ModelCard
from llmft.checkpoint.model_files import write_config
from llmft.checkpoint.reader import Checkpoint
from llmft.checkpoint.storage import Storage
from llmft.checkpoint.training_state import require_same_weights, saved_weights
from llmft.console import muted
from llmft.errors import ConfigError, first_line
from llmft.model.adapter import adapter_of
from llmft.model.loading import empty_model
from llmft.model.merging import merged_weight
from llmft.model.ties import tie
from llmft.scratch import scratch_folder


def export_checkpoint(
    checkpoint: Checkpoint,
    destination: Storage,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
    shard_bytes: int = SHARD_BYTES,
    merge_adapter: bool | None = None,
    base: str | None = None,
) -> None:
    """`dtype` and `merge_adapter` default to the run's own. `base` is where an adapter's base model is now."""
    # The checkpoint names weights from llmft's wrapper, which holds the transformers model as `model`.
    saved = {
        name.removeprefix("model."): stored
        for name, stored in checkpoint.state["weights"].items()
        if name.startswith("model.")
    }
    files, settings = _copy_model_files(checkpoint), checkpoint.state["identity"]
    merges = settings.get("export.merge_adapter", True) if merge_adapter is None else merge_adapter
    if dtype is None:
        keeps_masters = not merges and settings.get("export.dtype", "auto") == "auto"
        dtype = torch.float32 if keeps_masters else getattr(torch, checkpoint.state["export_dtype"])

    def read(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(checkpoint.layout(saved[name])[0], dtype=dtype)
        checkpoint.read_into({saved[name]: tensor})
        return tensor

    def add_model_files(folder: Path) -> None:
        shutil.copytree(files, folder, dirs_exist_ok=True)
        card = ModelCard(settings, checkpoint.state.get("origin"))
        card.write(folder, stored_kind(checkpoint), checkpoint.step, is_adapter=not merges)

    destination.discard_draft()
    if "base" not in checkpoint.state:
        if base is not None or not merges:
            option = "--no-merge-adapter" if base is None else "--base"
            raise ConfigError(f"{option}: {checkpoint} holds a whole model and no adapter; leave the option out.")
        model = _structure(checkpoint, files, dtype, trust_remote_code)
        _tie_as_saved(model, saved)
        require_same_weights(checkpoint, saved, model.state_dict(keep_vars=True))
        write_export(model, destination, dtype, read, add_model_files, shard_bytes)
    elif merges:
        model, read_merged = _merged(checkpoint, saved, base, trust_remote_code)
        write_config(copy.deepcopy(model.config), files, dtype)
        write_export(model, destination, dtype, read_merged, add_model_files, shard_bytes)
    else:
        if base is not None:
            name_base(files, base)
        write_adapter(saved, destination, dtype, read, add_model_files)


def _tie_as_saved(model: PreTrainedModel, saved: dict[str, str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tied: dict[str, list[str]] = {}
    for name in filter(parameters.__contains__, saved):
        tied.setdefault(saved[name], []).append(name)
    tie(model, list(tied.values()))


def _merged(
    checkpoint: Checkpoint, saved: dict[str, str], base: str | None, trust_remote_code: bool
) -> tuple[PreTrainedModel, Reader]:
    model = rebuild_model(checkpoint, base, trust_remote_code)
    adapter, trained = adapter_of(model), saved_weights(model)
    assert adapter is not None
    require_same_weights(checkpoint, saved, trained)
    checkpoint.read_into({saved[name]: weight for name, weight in trained.items()})
    adapter.merged_structure.config.architectures = [type(model).__name__]
    return adapter.merged_structure, lambda name, dtype: merged_weight(model, name, torch.detach).to(dtype).contiguous()


def _copy_model_files(checkpoint: Checkpoint) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
    for name in checkpoint.names():
        if name.startswith(f"{MODEL_FILES}/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.file(name), folder / name)
    return folder / MODEL_FILES


def _structure(checkpoint: Checkpoint, files: Path, dtype: torch.dtype, trust_remote_code: bool) -> PreTrainedModel:
    """The model without weights. Its config in `files` gets the export's dtype."""
    if (
        "auto_map" in json.loads((files / "config.json").read_bytes())
        and any(files.glob("*.py"))
        and not trust_remote_code
    ):
        raise ConfigError(
            f"{checkpoint} brings the model's own code in {MODEL_FILES}/; read it, then add --trust-remote-code."
        )
    try:
        with muted("transformers"):
            architecture = AutoConfig.from_pretrained(files, trust_remote_code=trust_remote_code)
            write_config(architecture, files, dtype)
            # A config can name kernels on the hub, which are code too.
            return empty_model(architecture, stored_kind(checkpoint), trust_remote_code, attn_implementation="eager")
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"cannot build the model of {checkpoint} ({first_line(error)}); "
            f"use transformers {checkpoint.state['versions']['transformers']}, which saved it."
        ) from error
