"""Writes a folder for plain `from_pretrained`, holding one of its shards in memory at a time."""

import contextlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

from llmft.checkpoint.tree import Tensors
from llmft.export.folder import INDEX, MODEL_MARK, WEIGHTS, ExportFolder
from llmft.export.model_files import ModelFiles, state_dtype
from llmft.export.rounding import rounded_to_nearest, rounded_without_bias
from llmft.export.source_weights import SourceWeights
from llmft.export.stored_names import StoredNames
from llmft.model.loading.ties import tied_names
from llmft.parallel import ranks
from llmft.runtime import RunError
from llmft.sharding.tensors import are_finite
from llmft.storage.folders import storage_errors

SHARD_BYTES = 2 * 10**9

Reader = Callable[[str], torch.Tensor]
"""Gives the whole tensor of that name, as training has it. Every rank calls it."""


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    is_the_sources: bool = False
    """Whether each tensor keeps its own type, with `dtype` for those that are new."""
    computed_in: torch.dtype | None = None
    """What the forward pass rounded the weights to. None where it used them in parts, as with an adapter."""

    @classmethod
    def of_export(
        cls, dtype: torch.dtype, is_auto: bool, computed_in: torch.dtype | None, has_adapter: bool, merges: bool
    ) -> Self:
        if has_adapter and merges:
            return cls(dtype, is_auto)
        return cls(torch.float32) if has_adapter and is_auto else cls(dtype, is_auto, computed_in)

    def narrowed(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """On the host. The nearest values are the trained model only if they are the ones that it computed with."""
        is_exact = dtype == self.computed_in or not tensor.is_floating_point()
        tensor = rounded_to_nearest(tensor, dtype) if is_exact else rounded_without_bias(tensor, dtype, name)
        return tensor.detach().contiguous()


@dataclass(frozen=True)
class Target:
    """Only rank 0 has the `files`."""

    folder: ExportFolder
    files: ModelFiles | None
    precision: Precision
    add_card: Callable[[Path], None]


def write_export(model: PreTrainedModel, read: Reader, target: Target, shard_bytes: int = SHARD_BYTES) -> None:
    """Every rank must call this. Of `model`, only the structure counts: the values come from `read`."""
    with writing(target.folder):
        writer = _Writer(model, target, shard_bytes) if ranks.rank() == 0 else None
    for number, shard in enumerate(ranks.from_rank_zero(writer.shards if writer else [])):
        for block in shard:
            tensors: Tensors = {}
            for aliases in block:
                tensor = read(aliases[0])
                tensors |= dict.fromkeys(aliases, writer.narrowed(aliases, tensor)) if writer else {}
            if writer:
                writer.add(tensors)
        with writing(target.folder):
            if writer:
                writer.write_shard(number)
    with writing(target.folder):
        if writer:
            writer.finish()


@contextlib.contextmanager
def writing(folder: ExportFolder) -> Iterator[None]:
    with ranks.together():
        try:
            with storage_errors(RunError, f"cannot write {folder}", "mend that and run the same command again"):
                yield
        except RunError:
            folder.storage.discard_draft()
            raise


def require_finite(weights: Tensors) -> None:
    for name, weight in weights.items():
        if not are_finite([weight]):
            fix = "export as bfloat16 or float32" if weight.dtype == torch.float16 else "lower optimizer.lr"
            raise RunError(f"nothing is exported, because {name} is not finite in {weight.dtype}; {fix}.")


class _Writer:
    def __init__(self, model: PreTrainedModel, target: Target, shard_bytes: int):
        assert target.files is not None
        self._target, self._files, self._precision = target, target.files, target.precision
        self._source = self._files.weights or SourceWeights({}, {})
        self._source.require_unchanged()
        self._weights = model.state_dict(keep_vars=True)
        self._names = StoredNames(model, self._source.dtypes or None)
        self._first_dtypes = {own: self._source.dtypes[name] for name, own in self._names.loaded_as.items()}
        self._waiting: Tensors = {}
        self._not_finite: Tensors = {}
        """Reported when the ranks next meet."""
        self._index: dict[str, str] = {}
        self._total_bytes = 0
        self._room = self._shard_bytes = shard_bytes
        self.shards: list[list[list[list[str]]]] = [[]]
        """In each, the blocks. In each of those, each tensor's names."""
        self._untouched: dict[int, list[str]] = defaultdict(list)
        self._plan()
        target.folder.storage.discard_draft()

    def narrowed(self, aliases: list[str], tensor: torch.Tensor) -> torch.Tensor:
        return self._precision.narrowed(aliases[0], tensor, self._dtype(aliases))

    def add(self, block: Tensors) -> None:
        trained = (name for name in block if _is_trainable_kind(self._weights[name]))
        self._not_finite |= {name: block[name] for name in trained if not are_finite([block[name]])}
        self._waiting |= {
            name: self._source.restored(name, tensor) for name, tensor in self._names.stored(block).items()
        }

    def write_shard(self, number: int) -> None:
        require_finite(self._not_finite)
        tensors, self._waiting = self._waiting, {}
        for name in self._untouched[number]:
            tensor = self._source.untouched[name]
            is_kept = self._precision.is_the_sources or not tensor.is_floating_point()
            dtype = tensor.dtype if is_kept else self._precision.dtype
            tensors[name] = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        file = WEIGHTS if len(self.shards) == 1 else f"model-{number + 1:05}-of-{len(self.shards):05}.safetensors"
        save_file(tensors, self._target.folder.storage.draft() / file, {"format": "pt"})
        self._target.folder.finish(file)
        self._index |= dict.fromkeys(tensors, file)
        self._total_bytes += sum(tensor.nbytes for tensor in tensors.values())

    def finish(self) -> None:
        draft = self._target.folder.storage.draft()
        self._files.copy_to(draft, is_adapter=False)
        state_dtype(draft, self._precision.dtype)
        self._target.add_card(draft)
        if len(self.shards) > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": dict(sorted(self._index.items()))}
            (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n")
        for file in set(self._index.values()):
            # safetensors makes its files readable by their owner alone.
            shutil.copymode(draft / MODEL_MARK, draft / file)
        self._target.folder.publish(MODEL_MARK)

    def _dtype(self, aliases: list[str]) -> torch.dtype:
        weight = self._weights[aliases[0]]
        first = next((self._first_dtypes[own] for own in aliases if own in self._first_dtypes), None)
        if (
            first is not None
            and self._precision.is_the_sources
            and first.is_floating_point == weight.is_floating_point()
        ):
            return first
        return self._precision.dtype if _is_trainable_kind(weight) else weight.dtype

    def _plan(self) -> None:
        """A block stays whole, since the source's format may join its tensors."""
        blocks = defaultdict(list)
        for names in tied_names(self._weights.items()):
            block = re.match(r".*?\.\d+\.", names[0])
            blocks[block[0] if block else names[0].rpartition(".")[0]].append(names)
        for members in blocks.values():
            self._make_room(sum(self._weights[names[0]].numel() * self._dtype(names).itemsize for names in members))
            self.shards[-1].append(members)
        for name, tensor in sorted(self._source.untouched.items()):
            self._make_room(tensor.nbytes)
            self._untouched[len(self.shards) - 1].append(name)

    def _make_room(self, size: int) -> None:
        if size > self._room and self._room < self._shard_bytes:
            self.shards.append([])
            self._room = self._shard_bytes
        self._room -= size


def _is_trainable_kind(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
