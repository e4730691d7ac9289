"""What an export needs of its source's weights: their names and types, and those that training never held."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file

from llmft.checkpoint.tree import Tensors
from llmft.export.stored_names import StoredNames
from llmft.model.loading.quantized import DECODED_DTYPE, decoded, split_quantized
from llmft.model.loading.source_files import named_dtype
from llmft.model.loading.weights import STORED_CONSTANT
from llmft.runtime import RunError

_DTYPES, _UNTOUCHED = "dtypes.json", "untouched.safetensors"


@dataclass
class SourceWeights:
    dtypes: dict[str, torch.dtype]
    """Of each tensor, by its name in the source."""
    untouched: Tensors
    """Those that the model does not load, such as a vision tower's."""
    originals: Tensors = field(default_factory=dict)
    """Those that an adapter's base holds only rounded to `frozen_dtype`."""
    frozen_dtype: torch.dtype = torch.float32
    _files: dict[Path, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Any, files: dict[Path, Tensors], frozen_dtype: torch.dtype, is_cut: bool, quantization: Any
    ) -> Self:
        """`model` has no adapter. If it `is_cut`, the layers that it lacks are left out."""
        tensors = {name: tensor for stored in files.values() for name, tensor in stored.items()}
        tensors, quantized = split_quantized(tensors) if quantization else (tensors, {})
        loaded = StoredNames(model, tensors.keys() | quantized).loaded_as
        cut = {_without_numbers(name) for name in loaded} if is_cut else set()
        others = (name for name in [*tensors, *quantized] if name not in loaded and not STORED_CONSTANT.search(name))
        untouched = {
            name: tensors[name] if name in tensors else decoded(quantized[name], quantization)
            for name in others
            if _without_numbers(name) not in cut
        }
        originals = {
            name: tensors[name]
            for name in loaded.keys() - quantized
            if frozen_dtype != torch.float32 and tensors[name].dtype != frozen_dtype
        }
        dtypes = {name: tensors[name].dtype if name in tensors else DECODED_DTYPE for name in (*loaded, *untouched)}
        watched = {file: _version(file) for file in files} if untouched or originals else {}
        return cls(dtypes, untouched, originals, frozen_dtype, watched)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / _DTYPES).exists():
            return None
        dtypes = {name: named_dtype(dtype) for name, dtype in json.loads((folder / _DTYPES).read_bytes()).items()}
        return cls(dtypes, load_file(folder / _UNTOUCHED) if (folder / _UNTOUCHED).exists() else {})

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in self.dtypes.items()}
        (folder / _DTYPES).write_text(json.dumps(dtypes))
        if self.untouched:
            save_file({name: _own(tensor) for name, tensor in self.untouched.items()}, folder / _UNTOUCHED)
            (folder / _UNTOUCHED).chmod((folder / _DTYPES).stat().st_mode)

    def require_unchanged(self) -> None:
        """A file that has been deleted or replaced can still be read. One that has been written over cannot."""
        for file, (inode, time) in self._files.items():
            if file.exists() and _version(file)[0] == inode and _version(file)[1] != time:
                raise RunError(
                    f"{file} has been written over during the run, and the export needs weights from it; restore it, "
                    "and run the same command again."
                )

    def restored(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, with the source's own bits in each row that the frozen base has only rounded."""
        original = self.originals.get(name)
        if original is None or original.shape[1:] != tensor.shape[1:] or original.numel() > tensor.numel():
            return tensor
        tensor, original = torch.atleast_1d(tensor.clone()), torch.atleast_1d(original)
        rows = tensor[: len(original)]
        is_same = (rows == original.to(self.frozen_dtype).to(tensor.dtype)).reshape(len(rows), -1).all(1)
        rows[is_same] = original[is_same].to(tensor.dtype)
        return tensor.view(tensor.shape if self.originals[name].ndim else ())


def _own(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _version(file: Path) -> tuple[int, int]:
    return file.stat().st_ino, file.stat().st_mtime_ns
