"""The files of the model that a run starts from."""

import contextlib
import functools
import json
import zipfile
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors.torch import load_file
from transformers.utils import cached_file

from llmft.config import ModelConfig

_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ANCHORS = ("config.json", "tokenizer_config.json", "tokenizer.json")
# In the order in which transformers prefers them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def named_dtype(name: str) -> torch.dtype:
    return getattr(torch, _SHORT_NAMES.get(name, name))


def weight_files(config: ModelConfig, download: bool = True) -> list[Path]:
    """Those that are missing are left for the loading to report."""
    name = config.pretrained_model_name_or_path
    fetch = functools.partial(_fetched, name, revision=config.revision, local_files_only=not download)
    first = next(filter(None, map(fetch, _WEIGHT_FILES)), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    shards = sorted(set(json.loads(first.read_text())["weight_map"].values()))
    with ThreadPoolExecutor(8) as threads:
        return list(filter(None, threads.map(fetch, shards)))


def mapped_tensors(file: Path) -> dict[str, torch.Tensor]:
    """They take no memory until they are read, and outlast the file's deletion."""
    if file.suffix == ".bin":
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return load_file(file)


def usual_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    """That of most values."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.numel()
    return max((torch.float32, torch.bfloat16, torch.float16), key=lambda dtype: sizes[dtype])


def files_like(patterns: Iterable[str], name: str, subfolder: str = "", **options: Any) -> dict[str, Path]:
    """Of a folder or a hub repository, by name. The patterns are in lower case, and only a / matches a /."""

    def is_wanted(file: str) -> bool:
        return any(fnmatchcase(file.lower(), each) and each.count("/") == file.count("/") for each in patterns)

    if not (folder := Path(name, subfolder)).is_dir():
        options = {key: options[key] for key in options.keys() & {"revision", "token", "cache_dir"}}
        # Offline, the cache has what it has.
        with contextlib.suppress(Exception):
            for file in huggingface_hub.list_repo_files(
                name, revision=options.get("revision"), token=options.get("token")
            ):
                if Path(file).is_relative_to(subfolder) and is_wanted(Path(file).relative_to(subfolder).as_posix()):
                    _fetched(name, file, **options)
        cached = (_fetched(name, file, subfolder=subfolder, local_files_only=True, **options) for file in _ANCHORS)
        if (anchor := next(filter(None, cached), None)) is None:
            return {}
        folder = anchor.parent
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern))
    return {file: path for path in paths if is_wanted(file := path.relative_to(folder).as_posix()) and path.is_file()}


def _fetched(name: str, filename: str, **options: Any) -> Path | None:
    try:
        path = cached_file(name, filename, **options)
    except OSError:
        return None
    return Path(path) if path else None
