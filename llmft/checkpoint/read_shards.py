"""Reads tensors from `torch.distributed.checkpoint`'s format into any sharding, without running code from it."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from llmft.checkpoint.tree import Tensors
from llmft.runtime.compat import CHECKPOINT_INDEX_GLOBALS
from llmft.sharding.tensors import local_part

INDEX = ".metadata"


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and f"{module}.{name}" not in CHECKPOINT_INDEX_GLOBALS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def read_index(path: Path) -> dcp.Metadata:
    with path.open("rb") as file:
        index = _IndexUnpickler(file).load()
    # torch loads any other entry with an unrestricted pickle.
    if not all(type(entry) is dcp.TensorStorageMetadata for entry in index.state_dict_metadata.values()):
        raise pickle.UnpicklingError("it lists something that is no tensor")
    return index


def read_into(targets: Tensors, index: dcp.Metadata, fetch: Callable[[str], Path]) -> None:
    """Fill this rank's part of each target, from only the files that hold it. Needs no other rank."""
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(
        {name: tensor.detach() for name, tensor in targets.items() if local_part(tensor).numel()}, index
    )
    plan = planner.create_local_plan()
    files = [fetch(name) for name in {index.storage_data[item.storage_index].relative_path for item in plan.items}]
    if files:
        reader = dcp.FileSystemReader(files[0].parent)
        reader.set_up_storage_reader(index, is_coordinator=False)
        reader.read_data(plan, planner).wait()
