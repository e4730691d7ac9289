"""Notes the collectives of a pass through the model, so that a rank can take part in them again without the model."""

from dataclasses import dataclass, field
from typing import Any

import torch

from llmft.runtime import compat


@dataclass(frozen=True)
class Collective:
    group: Any
    method: str
    layouts: tuple[tuple[int, torch.dtype, torch.device], ...]
    options: Any = field(compare=False)

    def join_with_zeros(self) -> None:
        tensors = [torch.zeros(size, dtype=dtype, device=device) for size, dtype, device in self.layouts]
        work = getattr(self.group, self.method)(*([tensors] if self.method == "allreduce" else tensors), self.options)
        if work is not None:
            work.wait()


class Journal:
    """A rank needs one for all its models, since it has one order of collectives. Without `entries` it notes none."""

    def __init__(self) -> None:
        self.entries: list[Collective] | None = None

    def watch(self, group: Any) -> Any:
        """A stand-in for a process group."""
        return _WatchedGroup(group, self)


class _WatchedGroup:
    def __init__(self, group: Any, journal: Journal):
        self._group, self._journal = group, journal

    # torch looks the group up when a collective fails. Not finding it would replace that error with another.
    def __eq__(self, other: object) -> bool:
        return self._group == (other._group if isinstance(other, _WatchedGroup) else other)

    def __hash__(self) -> int:
        return hash(self._group)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._group, name)
        if name not in compat.FSDP_COLLECTIVES:
            return member

        def noted(*arguments: Any) -> Any:
            work = member(*arguments)
            if self._journal.entries is not None:
                tensors = arguments[0] if name == "allreduce" else arguments[:-1]
                layouts = tuple((tensor.numel(), tensor.dtype, tensor.device) for tensor in tensors)
                self._journal.entries.append(Collective(self._group, name, layouts, arguments[-1]))
            return work

        return noted
