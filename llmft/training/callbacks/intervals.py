"""Tells when an evaluation or a save is due."""

import re
import time

from composer import Event, State, Timestamp

_SECONDS = {"s": 1, "sec": 1, "min": 60, "h": 3600}


class Interval:
    """Such as `500ba`, `1ep` or `15min`. Ask it once after each step."""

    def __init__(self, text: str, start: Timestamp):
        match = re.fullmatch(r"([\d.]+)([a-z]+)", text)
        assert match is not None
        self._length, self._unit = float(match[1]), match[2]
        self._started = time.monotonic()
        self._periods = self._periods_at(start)

    def has_passed(self, now: Timestamp) -> bool:
        before, self._periods = self._periods, self._periods_at(now)
        return self._periods > before

    def passes_within(self, state: State) -> bool:
        """Whether it may pass before the run's last step."""
        assert state.max_duration is not None
        steps = {"ba": 1, "ep": int(state.dataloader_len or 1)}.get(self._unit)
        return steps is None or (self._periods + 1) * self._length * steps < state.max_duration.value

    def _periods_at(self, now: Timestamp) -> int:
        if self._unit in _SECONDS:
            return int((time.monotonic() - self._started) / _SECONDS[self._unit] // self._length)
        return int(now.get(self._unit).value // self._length)


def is_within_epoch(state: State) -> bool:
    """False after an epoch's last step. What is due then waits for the epoch's own events, which advance the clock."""
    return state.timestamp.batch_in_epoch != state.dataloader_len


def is_last_step(state: State) -> bool:
    return state.max_duration is not None and state.timestamp >= state.max_duration


class EvaluationSchedule:
    """An `Evaluator`'s `eval_interval`: at each interval and at the end, with the clock as a resumed run finds it."""

    def __init__(self, interval: Interval):
        self._interval = interval
        self._evaluated_step = -1

    def __call__(self, state: State, event: Event) -> bool:
        if event == Event.ITERATION_END or (event == Event.BATCH_END and not is_within_epoch(state)):
            return False
        step = state.timestamp.batch.value
        if step == self._evaluated_step or not (self._interval.has_passed(state.timestamp) or is_last_step(state)):
            return False
        self._evaluated_step = step
        return True
