"""The files that hold a pretrained model's weights, and their dtype. Its config often names another, or none."""

import functools
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PretrainedConfig
from transformers.utils import cached_file

from llmft.config.schema import ExportConfig, ModelConfig
from llmft.parallel import ranks

_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_SAFETENSORS_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# In the order in which transformers prefers them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def named_dtype(name: str) -> torch.dtype:
    return getattr(torch, _SHORT_NAMES.get(name, name))


def export_dtype(export: ExportConfig, model: ModelConfig, architecture: PretrainedConfig) -> torch.dtype:
    """Every rank must call this. Only rank 0 is sure to have the source's files."""
    if export.dtype != "auto":
        return named_dtype(export.dtype)
    if not model.pretrained:
        return architecture.dtype if isinstance(architecture.dtype, torch.dtype) else torch.float32
    return ranks.from_rank_zero(
        source_dtype(model.pretrained_model_name_or_path) if ranks.rank() == 0 else torch.float32
    )


def source_dtype(name: str) -> torch.dtype:
    """The dtype of most values in the first weights file of a model that has already been loaded."""
    sizes = sum(map(_sizes_by_dtype, weight_files(name, download=False)[:1]), Counter())
    return max(_SAFETENSORS_DTYPES.values(), key=lambda dtype: sizes[dtype])


def weight_files(name: str, download: bool = True) -> list[Path]:
    """Those that are missing are left for the loading to report."""
    fetch = functools.partial(_fetched, name, download=download)
    first = next(filter(None, map(fetch, _WEIGHT_FILES)), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    shards = sorted(set(json.loads(first.read_text())["weight_map"].values()))
    with ThreadPoolExecutor(8) as threads:
        return list(filter(None, threads.map(fetch, shards)))


def _fetched(name: str, filename: str, download: bool) -> Path | None:
    try:
        path = cached_file(name, filename, local_files_only=not download)
    except OSError:
        return None
    return Path(path) if path else None


def _sizes_by_dtype(file: Path) -> Counter[torch.dtype | None]:
    sizes: Counter[torch.dtype | None] = Counter()
    if file.suffix == ".bin":
        for tensor in torch.load(file, map_location="meta", weights_only=True).values():
            sizes[tensor.dtype] += tensor.numel()
        return sizes
    with safe_open(file, "pt") as tensors:
        for header in map(tensors.get_slice, tensors.keys()):
            sizes[_SAFETENSORS_DTYPES.get(header.get_dtype())] += math.prod(header.get_shape())
    return sizes
