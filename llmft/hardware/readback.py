"""Gets numbers from the device while it goes on working."""

from typing import Self

import torch
import torch.distributed as dist

from llmft.parallel import ranks


class Readback:
    """`tensor.tolist()` would also wait for all work that has been launched since, such as the update."""

    def __init__(self, tensor: torch.Tensor):
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    @classmethod
    def of_sum_over_ranks(cls, tensor: torch.Tensor) -> Self:
        total = tensor.clone()
        if ranks.world_size() > 1:
            dist.all_reduce(total)
        return cls(total)

    def result(self) -> torch.Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy
