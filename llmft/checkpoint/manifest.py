"""A checkpoint's commit mark: its format version, and the size and checksum of each of its files."""

import contextlib
import hashlib
import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

from llmft.config.run_files import METRICS
from llmft.runtime import ConfigError
from llmft.storage.folders import Storage

FORMAT_VERSION = 1
MANIFEST, STATE, MODEL_FILES = "manifest.json", "state.json", "model"
# With what a desktop or NFS drops into any folder.
_OWN_FILE = re.compile(rf"{MANIFEST}|{STATE}|{METRICS}|\.metadata(\.tmp)?|__\d+_\d+\.distcp|(.*/)?\.(DS_Store|nfs\w+)")

Entry = dict[str, Any]


class DamagedCheckpoint(ConfigError):
    """A file is missing, or is not what was written."""


def saved_steps(checkpoints: Storage) -> list[int]:
    """Of the committed checkpoints in a run's `checkpoints` folder, oldest first."""
    return [step for step in begun_steps(checkpoints) if (checkpoints / f"ba{step}").is_committed(MANIFEST)]


def begun_steps(checkpoints: Storage) -> list[int]:
    return sorted(int(name[2:]) for name in checkpoints.names() if re.fullmatch(r"ba[1-9][0-9]*", name))


def foreign_files(checkpoint: Storage) -> list[str]:
    """Those that someone else has put into a checkpoint's folder."""
    others = sorted(name for name in checkpoint.files() if not _OWN_FILE.fullmatch(name))
    with contextlib.suppress(FileNotFoundError, ConfigError):
        listed = read_manifest(checkpoint.fetch(MANIFEST), str(checkpoint))
        return [name for name in others if name not in listed]
    return [name for name in others if not name.startswith(f"{MODEL_FILES}/")]


def entry_of(path: Path) -> Entry:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def write_manifest(folder: Path, entries: dict[str, Entry]) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, "files": entries}, indent=1))


def read_manifest(path: Path, place: str) -> dict[str, Entry]:
    """Each file's entry, by its name within the checkpoint."""
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format_version"])
        if version > FORMAT_VERSION:
            raise ConfigError(f"{place} has format version {version}, from a newer llmft; upgrade llmft to read it.")
        entries = {name: dict(entry) for name, entry in manifest["files"].items()}
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{place} is damaged: {MANIFEST} cannot be read") from None
    if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in entries):
        raise DamagedCheckpoint(f"{place} is damaged: {MANIFEST} names a file outside it")
    return entries
