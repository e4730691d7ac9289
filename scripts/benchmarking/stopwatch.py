"""Times a contender's steps."""

import statistics
import time
from typing import Any, SupportsInt

import torch

WARM_UP_STEPS = 3


class Stopwatch:
    """On a GPU it goes by the GPU's own clock, since a wait at each step's end would itself cost time."""

    def __init__(self, timed_steps: int):
        self.timed_steps = timed_steps
        self.blocking_save_seconds: float | None = None
        self._started = time.perf_counter()
        self._first_seconds = 0.0
        self._tokens: list[SupportsInt] = []
        self._ends: list[Any] = []

    def step_ended(self, tokens: SupportsInt) -> None:
        """Call it once the step's update has been launched, with the step's real tokens."""
        if not self._ends:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self._first_seconds = time.perf_counter() - self._started
        self._tokens.append(tokens)
        self._ends.append(_now())

    @property
    def steps(self) -> list[tuple[int, float]]:
        """Each one's tokens and seconds."""
        seconds = [self._first_seconds, *map(_seconds_between, self._ends, self._ends[1:])]
        return list(zip(map(int, self._tokens), seconds, strict=True))

    def tokens_per_second(self) -> float:
        return statistics.median(tokens / seconds for tokens, seconds in self.steps[WARM_UP_STEPS : self.timed_steps])


def _now() -> Any:
    if not torch.cuda.is_available():
        return time.perf_counter()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def _seconds_between(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000
