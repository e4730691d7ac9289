"""What FSDP exchanges in each of a step's microbatches: nothing that the next one would exchange again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from torch.distributed.fsdp import FSDPModule

from llmft.sharding.plan import FSDPPlan


@dataclass(frozen=True)
class Exchange:
    """By default, that of a microbatch which stands alone."""

    gathers: bool = True
    """Otherwise the weights are those that the microbatch before has kept."""
    keeps_weights: bool = False
    reduces_replicas: bool = True

    @classmethod
    def within_step(cls, plan: FSDPPlan, is_first: bool, is_last: bool) -> Self:
        return cls(
            gathers=is_first or not plan.keeps_gathered_weights,
            keeps_weights=plan.keeps_gathered_weights and not is_last,
            reduces_replicas=is_last or not plan.reduces_replicas_once,
        )

    def apply(self, units: Iterable[FSDPModule]) -> None:
        for unit in units:
            if self.gathers:
                # Weights that an evaluation has left gathered would spare this pass some collectives.
                unit.reshard()
            unit.set_reshard_after_backward(not self.keeps_weights, recurse=False)
            unit.set_requires_all_reduce(self.reduces_replicas, recurse=False)
