"""Deals examples out so that each group has about the same work."""

import heapq
import math
from collections.abc import Sequence

from transformers import PretrainedConfig


def attention_parity(architecture: PretrainedConfig) -> float:
    """The length at which an example's attention takes as long as its other products.

    Those take about 72 x width^2 operations a token, and attention 6 x width x length at half their speed.
    """
    text = architecture.get_text_config()
    width, heads = getattr(text, "hidden_size", None), getattr(text, "num_attention_heads", None)
    return 6 * width if heads and isinstance(width, int) else math.inf


def deal(lengths: Sequence[int], ranks: int, parity: float) -> list[list[int]]:
    """Each rank's positions in `lengths`. A step takes as long as its slowest rank."""
    return balance([length * (1 + length / parity) for length in lengths], ranks)


def balance(costs: Sequence[float], groups: int, max_size: int | None = None) -> list[list[int]]:
    """Split the positions of `costs` into groups of about equal sums, each with at most `max_size` members."""
    members: list[list[int]] = [[] for _ in range(groups)]
    open_groups = [(0.0, group) for group in range(groups)]
    for position in sorted(range(len(costs)), key=lambda position: -costs[position]):
        total, group = heapq.heappop(open_groups)
        members[group].append(position)
        if len(members[group]) != max_size:
            heapq.heappush(open_groups, (total + costs[position], group))
    return members
