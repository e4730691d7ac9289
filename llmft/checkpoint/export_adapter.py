"""Writes a folder that plain peft loads as an adapter."""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from llmft.checkpoint.export import Reader, require_finite, writing
from llmft.checkpoint.storage import Storage
from llmft.model.adapter import ADAPTER_CONFIG, NAME
from llmft.parallel import ranks


def write_adapter(
    names: Iterable[str],
    destination: Storage,
    dtype: torch.dtype,
    read: Reader,
    add_model_files: Callable[[Path], None],
) -> None:
    """Every rank must call this. `names` are those of the trained weights, within the transformers model."""
    tensors = {_peft_name(name): read(name, dtype).clone() for name in names}
    with writing(destination):
        if ranks.rank() == 0:
            require_finite(tensors, dtype)
            draft = destination.draft()
            add_model_files(draft)
            # With the base's config, transformers would look for the base's weights here too.
            (draft / "config.json").unlink()
            save_file(tensors, draft / "adapter_model.safetensors", {"format": "pt"})
            shutil.copymode(draft / ADAPTER_CONFIG, draft / "adapter_model.safetensors")
            destination.remove(ADAPTER_CONFIG)
            destination.commit(ADAPTER_CONFIG)


def name_base(folder: Path, base: str) -> None:
    settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings | {"base_model_name_or_path": base}, indent=2))


def _peft_name(name: str) -> str:
    parts = name.split(".")
    kept = [part for before, part in zip(["", *parts], parts, strict=False) if part != NAME or "lora_" not in before]
    return ".".join(["base_model.model", *kept])
