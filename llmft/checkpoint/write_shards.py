"""Writes tensors in `torch.distributed.checkpoint`'s format.

We drive its planner and writer ourselves, so that a rank copies only what it will write, and plans only once.
"""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from llmft.checkpoint.tree import Tensors
from llmft.parallel import ranks
from llmft.sharding.tensors import local_part

# Several files a rank can be written, checked and uploaded side by side.
FILE_BYTES = 2**29


@dataclass
class ShardPlan:
    files: list[dcp.SavePlan]
    """What this rank writes. Of a tensor that several ranks hold, one is given it."""
    metadata: dcp.Metadata | None
    """On rank 0 alone."""

    def parts(self, tensors: Tensors) -> Tensors:
        return {
            item.index.fqn: local_part(tensors[item.index.fqn].detach()) for file in self.files for item in file.items
        }


def plan_shards(tensors: Tensors) -> ShardPlan:
    """Every rank must call this. Of a plain tensor, rank 0's is saved."""
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({name: tensor.detach() for name, tensor in tensors.items() if _is_offered(tensor)})
    offers = ranks.to_rank_zero(planner.create_local_plan())
    if ranks.rank() > 0:
        return ShardPlan(ranks.deal([]), None)
    plans, metadata = planner.create_global_plan(offers)
    by_rank = [_as_files(plan) for plan in plans]
    named = iter(_Writer(".").prepare_global_plan([file for files in by_rank for file in files]))
    return ShardPlan(ranks.deal([[next(named) for _ in files] for files in by_rank]), metadata)


def write_file(folder: Path, file: dcp.SavePlan, parts: Tensors) -> list[WriteResult]:
    """The results name the file, as `storage_data.relative_path`."""
    return _Writer(folder).write_data(file, _Source(parts)).wait()


def write_index(folder: Path, metadata: dcp.Metadata, results: list[WriteResult]) -> None:
    _Writer(folder).finish(metadata, [results])


def _is_offered(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, DTensor) and tensor.numel():
        return tensor.to_local().numel() > 0
    return ranks.rank() == 0


def _as_files(plan: dcp.SavePlan) -> list[dcp.SavePlan]:
    files: list[list[dcp.WriteItem]] = []
    size = math.inf
    for item in plan.items:
        if size >= FILE_BYTES:
            files.append([])
            size = 0
        assert item.tensor_data is not None
        files[-1].append(item)
        size += math.prod(item.tensor_data.chunk.sizes) * item.tensor_data.properties.dtype.itemsize
    return [dataclasses.replace(plan, items=items) for items in files]


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path | str):
        # One thread, because the writer's further threads drop their errors. The storage flushes the files.
        super().__init__(folder, thread_count=1, per_thread_copy_ahead=0, sync_files=False)

    def storage_meta(self) -> None:
        """The default would record this machine's path."""


class _Source(dcp.DefaultSavePlanner):
    def __init__(self, parts: Tensors):
        super().__init__()
        self._parts = parts

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._parts[write_item.index.fqn]
