"""Picks a microbatch's tokens and the blocks to recompute: the fastest pair that fits. No device is involved."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

# A microbatch's casts, copies and launches take as long as this many tokens. So more tokens gain little beyond the cap.
_OVERHEAD_TOKENS = {"device": 1024, "offloaded": 8192}
MOST_TOKENS = 65536
_COST_OF_RECOMPUTING_ALL = 0.3
# To launch a block's forward and backward, however few its tokens. Recomputing it takes half as long again.
HOST_SECONDS_A_BLOCK = 0.004
_TOKEN_STEP = 256
_TRIALS, _WORTH_A_TRIAL = 6, 0.995
# Of all memory for fragments, and as much again of the free memory for microbatches unlike the trial's.
_SPARE = 0.03


@dataclass(frozen=True)
class Budget:
    tokens: int
    recomputed: int = 0
    """How many blocks."""


Size = Callable[[Budget], float]


@dataclass(frozen=True)
class Choices:
    """Budgets from `leanest` to `roomiest`."""

    leanest: Budget
    roomiest: Budget
    block_count: int
    is_offloaded: bool = False
    host_tokens: float = 0
    """The device gets through a microbatch of this many as fast as the host can launch it."""

    def time_a_token(self, budget: Budget) -> float:
        """Relative to a microbatch without end. A fixed model: timing would make a run's rounding vary."""
        overhead = _OVERHEAD_TOKENS["offloaded" if self.is_offloaded else "device"]
        recomputed = budget.recomputed / max(self.block_count, 1)
        on_device = 1 + _COST_OF_RECOMPUTING_ALL * recomputed + overhead / budget.tokens
        on_host = (1 + recomputed / 2) * self.host_tokens / budget.tokens
        # The larger of the two, and more where they are close, since each then waits for the other at times.
        return (on_device**4 + on_host**4) ** 0.25

    def fastest(self, size: Size, room: float) -> Budget | None:
        """Of those whose `size` is within `room`."""
        least, most = self.leanest.tokens, self.roomiest.tokens
        tokens = sorted({least, *range(least - least % _TOKEN_STEP + _TOKEN_STEP, most, _TOKEN_STEP), most})
        fitting = [
            Budget(tokens[count - 1], recomputed)
            for recomputed in range(self.roomiest.recomputed, self.leanest.recomputed + 1)
            if (count := bisect.bisect_right(tokens, room, key=lambda number: size(Budget(number, recomputed))))
        ]
        return min(fitting, key=self.time_a_token, default=None)

    def after_failure(self, budget: Budget, failed_tokens: int | None) -> Budget | None:
        """`failed_tokens` is the size of the microbatch that did not fit, or None if it was a single example."""
        if failed_tokens is not None:
            return Budget(max(1, min(budget.tokens, failed_tokens) * 3 // 4), budget.recomputed)
        left = self.leanest.recomputed - budget.recomputed
        return Budget(budget.tokens, budget.recomputed + math.ceil(left / 2)) if left > 0 else None


def room_within(limit: float, held: float) -> float:
    """What a microbatch may take beside the bytes that stay."""
    return (1 - _SPARE) * (limit - held) - _SPARE * limit


def search(choices: Choices, estimate: Size, measure: Size, room: float) -> tuple[Budget, float] | None:
    """The fastest budget that `measure` finds within `room`, with its size. `measure` is infinite where it fails.

    The estimate, scaled by the last measurement, says which to try. The leanest needs no more than to run at all.
    """
    measured: dict[Budget, float] = {}
    scale, ceiling = 1.0, math.inf
    best = None
    for _ in range(_TRIALS):
        aim = min(room / scale, ceiling)
        if best is not None and ceiling < math.inf and not estimate(best) < aim < ceiling:
            # The scale points at what has been tried, so halve the gap between what fits and what does not.
            aim = (estimate(best) + ceiling) / 2
        budget = choices.fastest(estimate, aim) or choices.leanest
        if budget in measured or (best and choices.time_a_token(budget) > _WORTH_A_TRIAL * choices.time_a_token(best)):
            break
        size = measured[budget] = measure(budget)
        if size <= room:
            best = budget
        else:
            ceiling = 0.99 * estimate(budget)
        scale = (max(size, 1) if size < math.inf else 1.6 * max(room, 1)) / estimate(budget)
    if best is not None:
        return best, measured[best]
    size = measured[choices.leanest] if choices.leanest in measured else measure(choices.leanest)
    return (choices.leanest, size) if size < math.inf else None
