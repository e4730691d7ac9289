"""`ParallelDims`: which ranks share data, weights or a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from llmft.parallel import ranks
from llmft.parallel.context import ContextGroup, context_group
from llmft.runtime import ConfigError, listed

CONTEXT = "parallelism.context"


@dataclass(frozen=True)
class ParallelDims:
    replicas: int = 1
    shards: int = 1
    context: int = 1
    """So many neighbours get the same share of a step. Weights are sharded over them as over any ranks."""
    _meshes: dict[str, DeviceMesh] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.world_size % self.context:
            possible = [str(size) for size in range(1, self.world_size + 1) if self.world_size % size == 0]
            raise ConfigError(
                f"{CONTEXT}: {self.context} does not divide the job's {self.world_size} rank(s); "
                f"set it to {listed(possible)}, which changes no result."
            )

    @property
    def world_size(self) -> int:
        return self.replicas * self.shards

    @property
    def data_ranks(self) -> int:
        """Into how many shares a step is dealt."""
        return self.world_size // self.context

    @property
    def data_rank(self) -> int:
        return ranks.rank() // self.context

    def over_the_step(self, numbers: Sequence[float]) -> list[float]:
        """Each number's sum over the shares. Every rank must call this."""
        return [total / self.context for total in ranks.totals(numbers)]

    def context_group(self) -> ContextGroup | None:
        """Every rank must call this."""
        return context_group(torch.distributed.group.WORLD, self.context) if self.context > 1 else None

    def mesh(self, device_type: str) -> DeviceMesh:
        """Every rank must call this. All models that are sharded by these dims get the same one."""
        if device_type not in self._meshes:
            self._meshes[device_type] = self._new_mesh(device_type)
        return self._meshes[device_type]

    def _new_mesh(self, device_type: str) -> DeviceMesh:
        if self.replicas == 1:
            return init_device_mesh(device_type, (self.shards,), mesh_dim_names=("shard",))
        # Groups of our own, since those of `init_device_mesh` would not have the job's timeout.
        grid = torch.arange(self.world_size, dtype=torch.int).view(self.replicas, self.shards)
        groups = [ranks.new_step_group(lines.tolist()) for lines in (grid.T, grid)]
        return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=("replicate", "shard"))
