"""The records of a dataset that `hf_name` names, through the `datasets` library."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmft.config import DatasetConfig
from llmft.data.read.parquet import as_written
from llmft.runtime import ConfigError, explained, listed

_SAVED_TO_DISK = ("dataset_dict.json", "state.json")


def hub_source(config: DatasetConfig, key: str) -> list[Path] | Iterator[tuple[str, dict[str, Any]]]:
    """Local JSON or CSV files are left to our own readers, since the library's turn `007` into 7."""
    import datasets

    # It would report each load to a server, local files included.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    name, arguments = str(Path(str(config.hf_name)).expanduser()), config.hf_kwargs
    with _loading(key, name):
        if any(Path(name, file).exists() for file in _SAVED_TO_DISK):
            rows = datasets.load_from_disk(name, **arguments)
            if isinstance(rows, dict):
                rows = rows[_split(config, key, list(rows))]
            elif config.split is not None:
                raise ConfigError(f"{key}.split: {name} is a single split; remove the key.")
        elif files := _local_files(datasets, name, config, key):
            return files
        elif config.split is not None:
            rows = datasets.load_dataset(name, split=config.split, **arguments)
        else:
            splits = datasets.load_dataset(name, **arguments)
            rows = splits[_split(config, key, list(splits))]
    return _records(rows, key, name)


def _local_files(datasets: Any, name: str, config: DatasetConfig, key: str) -> list[Path]:
    is_local = name in ("json", "csv") or Path(name).is_dir()
    is_plain = config.hf_kwargs.keys() <= {"name", "data_files", "data_dir"} and (config.split or "a").isidentifier()
    if not (is_local and is_plain):
        return []
    builder = datasets.load_dataset_builder(name, **config.hf_kwargs)
    splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    files = list(map(Path, splits[_split(config, key, list(splits))])) if builder.name in ("json", "csv") else []
    return files if all(file.is_file() and file.suffix not in (".zip", ".tar") for file in files) else []


def _split(config: DatasetConfig, key: str, splits: list[str]) -> str:
    usual = splits[0] if len(splits) == 1 else "train" if key.startswith("train_loader") else None
    if (split := config.split or usual) not in splits:
        raise ConfigError(f"{key}.split: {config.hf_name} has the splits {listed(splits, 'and')}; name one of them.")
    return str(split)


def _records(rows: Any, key: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with _loading(key, name):
        for number, row in enumerate(rows, start=1):
            yield f"{name} row {number}", {column: as_written(value) for column, value in row.items()}


def _loading(key: str, name: str) -> contextlib.AbstractContextManager[None]:
    fix = "check the name, split and hf_kwargs, the network and, for a gated dataset, HF_TOKEN"
    return explained(f"{key}.hf_name: cannot load {name}", f"{fix}. Name your own files in path")
