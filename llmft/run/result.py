"""What a user means by the result of a run: which of its checkpoints, or which Hugging Face folder."""

import tempfile
from pathlib import Path

from llmft.checkpoint.load import Checkpoint, find_checkpoint
from llmft.checkpoint.manifest import saved_steps
from llmft.config.run_files import CONFIG, STATUS
from llmft.export.folder import ADAPTER_MARK, ADAPTER_WEIGHTS, MODEL_MARK, ExportFolder
from llmft.export.from_checkpoint import export_checkpoint
from llmft.run.folder import RunFolder
from llmft.runtime import ConfigError
from llmft.runtime.scratch import scratch_folder
from llmft.storage import open_storage
from llmft.storage.folders import LocalStorage, Storage, storage_errors

_FIX = "name a run's save_folder, a checkpoint, or an exported model"


def result_checkpoint(location: str, key: str) -> Checkpoint:
    """Of a run's folder the newest, or the best if the run has finished with that."""
    run = RunFolder(location)
    with storage_errors(ConfigError, f"{key}: cannot read {run}", _FIX):
        status = run.status()
    return find_checkpoint(
        str(run.checkpoints / f"ba{status.best_step}") if status and status.best_step else location, key
    )


def local_result(location: str, key: str, base: str | None, trust_remote_code: bool) -> tuple[Path, str | None]:
    """A Hugging Face folder on this machine, and `base` unless that has been merged into it."""
    with storage_errors(ConfigError, f"{key}: cannot read {location}", _FIX):
        if (export := _usable_export(location)) is not None:
            return on_this_machine(export), base
    checkpoint, folder = result_checkpoint(location, key), scratch_export()
    print(f"Reading {checkpoint}")
    export_checkpoint(checkpoint, folder, None, trust_remote_code, merge_adapter=True, base=base)
    return on_this_machine(folder.storage), None


def existing_export(location: str, key: str, is_merged: bool | None) -> ExportFolder | None:
    """`location` itself, or the export of the run that has finished there, if it is of the wanted kind."""
    storage, run = open_storage(location), RunFolder(location)
    with storage_errors(ConfigError, f"{key}: cannot read {location}", _FIX):
        if _is_a_model(storage):
            export = ExportFolder(storage)
        elif (status := run.status()) is not None and status.is_finished and run.export.is_whole():
            export = run.export
        else:
            return None
        return export if is_merged in (None, ADAPTER_WEIGHTS not in export.storage.names()) else None


def scratch_export() -> ExportFolder:
    return ExportFolder(LocalStorage(_new_folder() / "hf"))


def _is_a_model(storage: Storage) -> bool:
    """A run may have been saved in the folder of the model that it started from."""
    names = storage.names()
    return bool(names & {MODEL_MARK, ADAPTER_MARK}) and not names >= {STATUS, CONFIG}


def _usable_export(location: str) -> Storage | None:
    storage, run = open_storage(location), RunFolder(location)
    if _is_a_model(storage):
        return storage
    if (status := run.status()) is None or not run.export.is_complete():
        return None
    # Only a checkpoint knows what the run did to an adapter's base, such as quantizing it.
    is_whole = ADAPTER_WEIGHTS not in run.export.storage.names()
    return run.export.storage if (status.is_finished and is_whole) or not saved_steps(run.checkpoints) else None


def on_this_machine(storage: Storage) -> Path:
    if isinstance(storage, LocalStorage):
        return storage.path
    folder = _new_folder()
    for name in storage.files():
        if "/" not in name:
            (folder / name).symlink_to(storage.fetch(name))
    return folder


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=scratch_folder()))
