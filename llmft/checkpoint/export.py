"""Writes a folder for plain `from_pretrained`, holding one of its shards in memory at a time."""

import contextlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from llmft.checkpoint.storage import Storage, storage_errors
from llmft.checkpoint.tree import Tensors
from llmft.console import muted
from llmft.errors import RunError
from llmft.model.adapter import ADAPTER_CONFIG
from llmft.model.ties import tied_names
from llmft.parallel import ranks
from llmft.parallel.tensors import are_finite

SHARD_BYTES = 2 * 10**9
_WEIGHTS, _MARK = "model.safetensors", "config.json"

Reader = Callable[[str, torch.dtype], torch.Tensor]
"""Gives rank 0 the whole tensor of that name on the host. Every rank calls it."""


def write_export(
    model: PreTrainedModel,
    destination: Storage,
    dtype: torch.dtype,
    read: Reader,
    add_model_files: Callable[[Path], None],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Of `model`, only the structure counts: the values come from `read`."""
    weights = model.state_dict(keep_vars=True)
    dtypes = {name: dtype if _is_trainable_kind(tensor) else tensor.dtype for name, tensor in weights.items()}
    shards = _shards(weights, dtypes, shard_bytes)
    for number, shard in enumerate(shards, start=1):
        tensors: Tensors = {}
        for aliases in shard:
            # Tied weights must still be one tensor when transformers looks for them.
            tensors.update(dict.fromkeys(aliases, read(aliases[0], dtypes[aliases[0]])))
        file = _WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        with writing(destination):
            if ranks.rank() == 0:
                require_finite({name: tensors[name] for name in tensors if _is_trainable_kind(weights[name])}, dtype)
                _write_shard(model, tensors, destination.draft() / file)
    with writing(destination):
        if ranks.rank() == 0:
            add_model_files(destination.draft())
            (destination.draft() / ADAPTER_CONFIG).unlink(missing_ok=True)
            if len(shards) > 1:
                _write_index(
                    destination.draft(),
                    sum(weights[names[0]].numel() * dtypes[names[0]].itemsize for shard in shards for names in shard),
                )
            destination.remove(_MARK)
            destination.commit(_MARK)


@contextlib.contextmanager
def writing(destination: Storage) -> Iterator[None]:
    with ranks.together():
        try:
            with storage_errors(RunError, f"cannot write {destination}", "mend that and run the same command again"):
                yield
        except RunError:
            destination.discard_draft()
            raise


def _is_trainable_kind(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_floating_point()


def _shards(weights: Tensors, dtypes: dict[str, torch.dtype], shard_bytes: int) -> list[list[list[str]]]:
    """For each shard, each tensor's names. A block stays whole, since the hub's format may fuse its tensors."""
    blocks = defaultdict(list)
    for names in tied_names(weights.items()):
        block = re.match(r".*?\.\d+\.", names[0])
        blocks[block[0] if block else names[0].rpartition(".")[0]].append(names)
    shards: list[list[list[str]]] = []
    room = 0
    for members in blocks.values():
        size = sum(weights[names[0]].numel() * dtypes[names[0]].itemsize for names in members)
        if size > room or not shards:
            shards.append([])
            room = shard_bytes
        shards[-1] += members
        room -= size
    return shards


def require_finite(weights: Tensors, dtype: torch.dtype) -> None:
    for name, weight in weights.items():
        if not are_finite([weight]):
            fix = "export as bfloat16 or float32" if dtype == torch.float16 else "lower optimizer.lr"
            raise RunError(f"nothing is exported, because {name} is not finite in {dtype}; {fix}.")


def _write_shard(model: PreTrainedModel, tensors: Tensors, path: Path) -> None:
    """Through transformers, which gives the tensors the hub's names and layout."""
    folder = path.with_name("shard")
    generation = getattr(model, "generation_config", None)
    # The model's own may be ones that transformers refuses to save.
    model.generation_config = GenerationConfig()
    try:
        with muted("transformers"):
            model.save_pretrained(folder, state_dict=tensors, max_shard_size=2**62)
    finally:
        model.generation_config = generation  # type: ignore[assignment]
    # safetensors makes its files readable by their owner alone.
    shutil.copymode(folder / _MARK, (folder / _WEIGHTS).rename(path))
    shutil.rmtree(folder)


def _write_index(folder: Path, total_bytes: int) -> None:
    files = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as shard:
            files.update(dict.fromkeys(shard.keys(), path.name))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
    (folder / f"{_WEIGHTS}.index.json").write_text(json.dumps(index, indent=2) + "\n")
