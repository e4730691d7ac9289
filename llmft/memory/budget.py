"""Picks a microbatch's tokens and what its blocks save: the fastest pair that fits. No device is involved."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from llmft.activations.checkpointing import Savings

# A microbatch's casts, copies and launches take as long as this many tokens. So more tokens gain little beyond the cap.
_OVERHEAD_TOKENS = {"device": 1024, "offloaded": 8192}
MOST_TOKENS = 65536
_COST_OF_RECOMPUTING_ALL, _COST_OF_OFFLOADING_ALL, _COST_OF_TILES = 0.3, 0.02, 0.15
# To launch a block's forward and backward, however few its tokens. Recomputing it takes half as long again.
HOST_SECONDS_A_BLOCK = 0.004
_TOKEN_STEP = 256
_TRIALS, _WORTH_A_TRIAL = 6, 0.995
# Of all memory for fragments, and as much again of the free memory for microbatches unlike the trial's.
_SPARE = 0.03


@dataclass(frozen=True)
class _Tokens:
    tokens: int
    """On each rank. An example that has more is a microbatch by itself."""


@dataclass(frozen=True)
class Budget(Savings, _Tokens):
    """The savings are those of its fullest microbatch."""


Size = Callable[[Budget], float]


@dataclass(frozen=True)
class Choices:
    """Budgets from `leanest` to `roomiest`, and beyond those for an example that needs more."""

    leanest: Budget
    roomiest: Budget
    block_count: int
    is_offloaded: bool = False
    host_tokens: float = 0
    """The device gets through a microbatch of this many as fast as the host can launch it."""
    largest: int = 0
    """The tokens of the largest example."""
    attention_share: float = 0
    """Of its work, if recomputed blocks can keep attention's output."""
    host_inputs: int = 0
    """How many blocks' inputs the host has room for."""
    has_tiles: bool = False

    def recomputing(self, tokens: int) -> list[Budget]:
        """From the fewest blocks to the most."""
        keeps = _COST_OF_RECOMPUTING_ALL * self.attention_share > _COST_OF_TILES * (1 - self.attention_share)
        counts = range(self.roomiest.recomputed, self.leanest.recomputed + 1)
        return [Budget(tokens, count, self.roomiest.offloaded, False, count * keeps) for count in counts]

    def further(self, tokens: int) -> list[Budget]:
        """What is left when all blocks are recomputed, the cheapest first."""
        steps = self.recomputing(tokens)[-1:]
        counts = range(steps[0].offloaded + 1, min(self.host_inputs, steps[0].recomputed) + 1)
        steps += [replace(steps[-1], offloaded=count) for count in counts]
        steps += [replace(steps[-1], is_tiled=True)] * (self.has_tiles and steps[-1].recomputed > 0)
        steps += [replace(steps[-1], keeping_attention=count) for count in range(steps[-1].keeping_attention)][::-1]
        return steps[1:]

    @property
    def last_resort(self) -> Budget:
        return [*self.recomputing(self.leanest.tokens), *self._for_the_largest][-1]

    @property
    def _for_the_largest(self) -> list[Budget]:
        """Offload and tiles are for that alone. Smaller examples had better be fewer to a microbatch."""
        choices = self if self.leanest.tokens <= self.largest else replace(self, host_inputs=0, has_tiles=False)
        return choices.further(self.leanest.tokens)

    @property
    def without_margin(self) -> list[Budget]:
        """What to try when none fits with room to spare. Offload and tiles may cost time and gain next to nothing."""
        return list(dict.fromkeys([self.leanest, self.last_resort]))

    def time_a_token(self, budget: Budget) -> float:
        """Relative to a microbatch without end. A fixed model: timing would make a run's rounding vary."""
        overhead = _OVERHEAD_TOKENS["offloaded" if self.is_offloaded else "device"]
        counts = budget.recomputed, budget.offloaded, budget.keeping_attention
        recomputed, offloaded, keeping = (count / max(self.block_count, 1) for count in counts)
        on_device = (
            1 + _COST_OF_RECOMPUTING_ALL * (recomputed - self.attention_share * keeping) + overhead / budget.tokens
        )
        on_device += _COST_OF_OFFLOADING_ALL * offloaded + _COST_OF_TILES * (1 - self.attention_share) * budget.is_tiled
        on_host = (1 + recomputed / 2) * self.host_tokens / budget.tokens
        # The larger of the two, and more where they are close, since each then waits for the other at times.
        return (on_device**4 + on_host**4) ** 0.25

    def fastest(self, size: Size, room: float) -> Budget | None:
        """Of those whose `size` is within `room`."""
        least, most = self.leanest.tokens, self.roomiest.tokens
        tokens = sorted({least, *range(least - least % _TOKEN_STEP + _TOKEN_STEP, most, _TOKEN_STEP), most})
        fitting = [
            replace(own, tokens=tokens[count - 1])
            for own in self.recomputing(least)
            if (count := bisect.bisect_right(tokens, room, key=lambda number: size(replace(own, tokens=number))))
        ]
        fitting = fitting or [budget for budget in self._for_the_largest if size(budget) <= room]
        return min(fitting, key=self.time_a_token, default=None)

    def lighter(self, budget: Budget, size: Size, room: float) -> Budget:
        """For its tokens, with the least savings that fit. At most it has its own."""
        steps = [
            own for own in self.recomputing(budget.tokens) + self.further(budget.tokens) if own.depth < budget.depth
        ]
        return [*steps, budget][bisect.bisect_left(steps, True, key=lambda own: size(own) <= room)]

    def for_short_examples(self, budget: Budget, size: Size, room: float) -> Budget:
        """Where only long ones need its savings, the others are packed into microbatches that do not."""
        if budget.depth <= Savings(budget.recomputed, self.roomiest.offloaded).depth and not budget.keeping_attention:
            return budget
        most = min(budget.tokens, MOST_TOKENS)
        bounds = replace(self.leanest, tokens=min(most, _TOKEN_STEP)), replace(self.roomiest, tokens=most)
        short = Choices(*bounds, self.block_count, self.is_offloaded, self.host_tokens)
        fastest = min(filter(None, [replace(budget, tokens=most), short.fastest(size, room)]), key=short.time_a_token)
        return replace(budget, tokens=fastest.tokens)

    def after_failure(self, budget: Budget, failed_tokens: int | None) -> Budget | None:
        """`failed_tokens` is the size of the microbatch that did not fit, or None if it was a single example."""
        if failed_tokens is not None:
            return replace(budget, tokens=max(1, min(budget.tokens, failed_tokens) * 3 // 4))
        for steps in (self.recomputing(budget.tokens), self.further(budget.tokens)):
            if left := [own for own in steps if own.depth > budget.depth]:
                return left[(len(left) - 1) // 2]
        return None


def room_within(limit: float, held: float) -> float:
    """What a microbatch may take beside the bytes that stay."""
    return (1 - _SPARE) * (limit - held) - _SPARE * limit


def search(choices: Choices, estimate: Size, measure: Size, room: float) -> tuple[Budget, float] | None:
    """The fastest budget that `measure` finds within `room`, with its size. `measure` is infinite where it fails.

    The estimate, scaled by the last measurement, says which to try. The last ones need no more than to run at all.
    """
    measured: dict[Budget, float] = {}
    scale, ceiling = 1.0, math.inf
    best = None
    for _ in range(_TRIALS):
        aim = min(room / scale, ceiling)
        if best is not None and ceiling < math.inf and not estimate(best) < aim < ceiling:
            # The scale points at what has been tried, so halve the gap between what fits and what does not.
            aim = (estimate(best) + ceiling) / 2
        budget = choices.fastest(estimate, aim) or choices.last_resort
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
    sizes = ((last, measured[last] if last in measured else measure(last)) for last in choices.without_margin)
    return next((pair for pair in sizes if pair[1] < math.inf), None)
