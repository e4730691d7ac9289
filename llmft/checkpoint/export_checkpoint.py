"""Exports a checkpoint in one CPU process, with no need for the model that the run started from."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedModel

from llmft.checkpoint.export import SHARD_BYTES, write_export
from llmft.checkpoint.manifest import MODEL_FILES
from llmft.checkpoint.model_files import write_config
from llmft.checkpoint.reader import Checkpoint
from llmft.checkpoint.scratch import scratch_folder
from llmft.checkpoint.storage import Storage
from llmft.checkpoint.training_state import require_same_weights
from llmft.console import muted
from llmft.errors import ConfigError, first_line
from llmft.model.loading import empty_model, tie


def export_checkpoint(
    checkpoint: Checkpoint,
    destination: Storage,
    dtype: torch.dtype | None = None,
    trust_remote_code: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Without a `dtype`, that of the run's own export."""
    # The checkpoint names weights from llmft's wrapper, which holds the transformers model as `model`.
    saved = {
        name.removeprefix("model."): stored
        for name, stored in checkpoint.state["weights"].items()
        if name.startswith("model.")
    }
    files = _copy_model_files(checkpoint)
    dtype = dtype or getattr(torch, checkpoint.state["export_dtype"])
    model = _structure(checkpoint, files, dtype, trust_remote_code)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tied: dict[str, list[str]] = {}
    for name in filter(parameters.__contains__, saved):
        tied.setdefault(saved[name], []).append(name)
    tie(model, list(tied.values()))
    require_same_weights(checkpoint, saved, model.state_dict(keep_vars=True))

    def read(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(checkpoint.layout(saved[name])[0], dtype=dtype)
        checkpoint.read_into({saved[name]: tensor})
        return tensor

    def add_model_files(folder: Path) -> None:
        shutil.copytree(files, folder, dirs_exist_ok=True)

    destination.discard_draft()
    write_export(model, destination, dtype, read, add_model_files, shard_bytes)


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
            return empty_model(architecture, trust_remote_code, attn_implementation="eager")
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"cannot build the model of {checkpoint} ({first_line(error)}); "
            f"use transformers {checkpoint.state['versions']['transformers']}, which saved it."
        ) from error
