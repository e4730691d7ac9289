"""Gathers each block's weights while the block before it computes.

FSDP does so by itself in backward, but in forward only while the host happens to run ahead of the device.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn


def prefetch_in_running_order(root: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """The next pass shows the order. A block that it leaves out, such as a vision tower's, is never fetched ahead."""
    order: list[nn.Module] = []

    def arrange(*unused: Any) -> None:
        for hook in hooks:
            hook.remove()
        units: list[Any] = [root, *order]
        # A block that runs twice has no one successor.
        if len(set(order)) == len(order):
            for unit, following in itertools.pairwise(units):
                unit.set_modules_to_forward_prefetch([following])

    hooks = [block.register_forward_pre_hook(lambda block, _: order.append(block)) for block in blocks]
    hooks.append(root.register_forward_hook(arrange))
