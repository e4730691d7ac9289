"""A model of a step's time on several GPUs, from its arithmetic and the bytes that FSDP moves."""

import math
from dataclasses import dataclass
from typing import Self

from llmft.hardware.gpu_speeds import H100_FLOPS
from llmft.memory.footprint import Footprint
from llmft.memory.forecast import Forecast

# Fitted to Llama 3.2 1B's shape on one H200.
_SHARE_OF_PEAK = 0.64
_H100_PEAK = 790e12
_HOST_BYTES_A_SECOND = 25e9
_GPU_BYTES_A_SECOND = 3e12


@dataclass(frozen=True)
class Speeds:
    flops: float
    """A GPU's peak in bf16."""
    node_link: float
    """Bytes a second between the GPUs of a node."""
    network: float
    """Bytes a second out of a node."""

    @property
    def usual_flops(self) -> float:
        return H100_FLOPS * self.flops / _H100_PEAK


@dataclass(frozen=True)
class Traffic:
    """The bytes of the whole tensors that a rank's collectives work on in a step."""

    gathered: float
    scattered: float
    replicated: float

    @classmethod
    def of(cls, footprint: Footprint, microbatches: int) -> Self:
        plan, shapes, size = footprint.plan, footprint.shapes, footprint.plan.compute_dtype.itemsize
        for_backward = shapes.total.size(size) - shapes.root.size(size) if plan.frees_gathered_blocks else 0
        gathers = 1 if plan.keeps_gathered_weights else microbatches
        reductions = 1 if plan.reduces_replicas_once else microbatches
        return cls(
            gathered=(plan.dims.shards > 1) * gathers * (shapes.total.size(size) + for_backward),
            scattered=(plan.dims.shards > 1) * microbatches * 4 * shapes.total.trained,
            replicated=(plan.dims.replicas > 1) * reductions * footprint.gradients,
        )


def step_time(outlook: Forecast, share_tokens: int, speeds: Speeds) -> dict[str, float]:
    """In seconds. A step takes the `least` if communication overlaps fully with computing, and the `most` if not."""
    footprint = outlook.footprint
    microbatches = math.ceil(share_tokens / footprint.fullest(outlook.budget).tokens)
    compute = share_tokens * footprint.flops_a_token * outlook.time_a_token / (_SHARE_OF_PEAK * speeds.flops)
    offloaded = footprint.weights + footprint.gradients + footprint.optimizer - footprint.resident
    compute += offloaded / _HOST_BYTES_A_SECOND + microbatches * _decoding(outlook)
    communication = _communication(footprint, microbatches, share_tokens, outlook.machine.ranks_per_node, speeds)
    return {
        "compute": compute,
        "communication": communication,
        "least": max(compute, communication),
        "most": compute + communication,
    }


def _decoding(outlook: Forecast) -> float:
    """Each pass of a microbatch reads all NF4 codes and writes their values, however few experts a token takes."""
    shapes, size = outlook.footprint.shapes, outlook.footprint.plan.compute_dtype.itemsize
    passes = 2 + outlook.budget.recomputed / max(shapes.block_count, 1)
    return passes * shapes.quantized_values * (0.5 + size) / _GPU_BYTES_A_SECOND


def _communication(footprint: Footprint, microbatches: int, tokens: int, ranks_per_node: int, speeds: Speeds) -> float:
    """Each collective is a ring, which goes at the pace of its slowest link."""
    plan, traffic = footprint.plan, Traffic.of(footprint, microbatches)
    over_all = speeds.node_link
    if plan.dims.world_size > ranks_per_node:
        over_all = min(speeds.node_link, speeds.network)
    among_shards = over_all if plan.dims.shards > ranks_per_node else speeds.node_link
    # Each shard's ring of replicas leaves the node on its own.
    among_replicas = speeds.network / plan.dims.shards if plan.dims.shards > 1 else over_all
    # Queries and outputs, and about half as much of keys and values, in forward, again and in backward.
    exchanged = 3 * 2.5 * tokens * plan.compute_dtype.itemsize * sum(width for width, _ in footprint.shapes.mixers)
    exchanges = (
        exchanged * (1 - 1 / plan.dims.context) / (over_all if plan.dims.context > ranks_per_node else speeds.node_link)
    )
    sharding = (traffic.gathered + traffic.scattered) * (1 - 1 / plan.dims.shards) / among_shards
    return sharding + exchanges + 2 * traffic.replicated * (1 - 1 / plan.dims.replicas) / among_replicas
