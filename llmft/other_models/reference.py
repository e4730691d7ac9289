"""Computes the reference's log-probabilities before the first step, so that no second model stays in memory."""

import contextlib
import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llmft.batches.sample import Sample
from llmft.checkpoint.load import Checkpoint, find_checkpoint
from llmft.config import Config
from llmft.data.pipeline import progress_bar
from llmft.data.steps.dealing import BaseSteps
from llmft.other_models.frozen import FrozenModel
from llmft.other_models.passes import Pass
from llmft.parallel import ranks
from llmft.parallel.dims import ParallelDims
from llmft.run.folder import RunFolder
from llmft.run.reference_values import ReferenceValues, key_of
from llmft.run.start import Start
from llmft.runtime import ConfigError, say, signals

_SECONDS_BETWEEN_PARTS = 60
_OF_THE_MODEL = ("model", "seed", "tokenizer")
_OF_AN_ORDER = ("train_loader", "eval_loader", "global_train_batch_size", "seed", "objective.name", "max_seq_len")


class Reference:
    """Every rank makes one. Without an `other`, it is the model as the run started."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        start: Start,
        steps: Mapping[str, BaseSteps],
        total_steps: int,
        other: FrozenModel | None,
    ):
        self._start, self._steps, self.other = start, steps, other
        own = [_settings(start, _OF_THE_MODEL), start.first_weights and start.first_weights["digest"]]
        self.values = ReferenceValues(folder, _checksum(start.identity["objective.reference"] if other else own))
        self._ranges = {
            key: range(start.step, total_steps) if key == "train_loader" else range(each.per_epoch)
            for key, each in steps.items()
        }
        self._orders = {key: _checksum([key, config.max_seq_len, _settings(start, _OF_AN_ORDER)]) for key in steps}
        with ranks.together():
            self._missing = {key: self._from_the_first_gap(key) for key in steps}

    @property
    def is_whole(self) -> bool:
        return not any(self._missing.values())

    def start_for_the_model(self) -> Start:
        """A resumed run that lacks values takes its first weights once more, and its checkpoint's only afterwards."""
        if self.is_whole or self.other is not None or self._start.state is None:
            return self._start
        first = first_checkpoint(self._start, "objective.reference", "name their export in objective.reference")
        return dataclasses.replace(self._start, weights=first)

    def compute(self, dims: ParallelDims, pass_for: Callable[[str], Pass]) -> None:
        """Every rank must call this."""
        started, count = time.monotonic(), sum(map(len, self._missing.values()))
        with progress_bar("Reference", "steps", total=count, disable=ranks.rank() > 0) as bar:
            for key in self._steps:
                for _ in self._compute_steps(key, dims, pass_for(key)):
                    bar.update()
        self._missing.clear()
        say(f"Reference: {count:,} batch(es) computed in {time.monotonic() - started:.0f} s")

    def _compute_steps(self, key: str, dims: ParallelDims, forward: Pass) -> Iterator[None]:
        steps, saved_at, under_way = self._steps[key], time.monotonic(), set[tuple[int, ...]]()
        for step in self._missing[key]:
            with ranks.together():
                planned = steps.planned(step)
            # Dealt and packed as the step itself will be.
            share = steps.dealt(planned, dims.data_rank, dims.data_ranks)
            for of in (_rows, _companions):
                if wanted := {_keys(each) for each in of(planned) if self.values.lacks(each)} - under_way:
                    forward.add([each for each in of(share) if _keys(each) in wanted])
                    under_way |= wanted
            stops = ranks.largest(bool(signals.stop_requests))
            is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_PARTS
            if stops or ranks.largest(is_due) or step == self._missing[key][-1]:
                values = {
                    key: value for each, own in forward.take() for key, value in zip(_keys(each), own, strict=True)
                }
                self.values.add(values, {self._orders[key]: (self._ranges[key].start, step + 1)})
                saved_at, under_way = time.monotonic(), set()
            if stops:
                say("Stopped while computing the reference. The same command continues from there.")
                signals.stop_requests.times.clear()
                raise signals.Stopped
            yield

    def _from_the_first_gap(self, key: str) -> range:
        steps, wanted = self._steps[key], self._ranges[key]
        first, end = self.values.covered.get(self._orders[key], (0, 0))
        for step in range(max(end, wanted.start) if first <= wanted.start else wanted.start, wanted.stop):
            if any(map(self.values.lacks, [*(planned := steps.planned(step)), *_companions(planned)])):
                return range(step, wanted.stop)
        return range(0)


def first_checkpoint(start: Start, key: str, fix: str) -> Checkpoint | None:
    """That whose weights a resumed run took at its first start, if any."""
    if (first := start.first_weights) is None:
        return None
    with contextlib.suppress(ConfigError):
        if (checkpoint := find_checkpoint(first["place"], "load_path")).digest == first["digest"]:
            return checkpoint
    raise ConfigError(
        f"{key}: this run has new rows to compare with the weights that it started from, and "
        f"{first['place']} no longer holds them; restore it, or {fix}."
    )


def _rows(samples: list[Sample]) -> list[Sample]:
    return samples


def _companions(samples: list[Sample]) -> list[Sample]:
    return [sample.companion for sample in samples if sample.companion]


def _keys(sample: Sample) -> tuple[int, ...]:
    return tuple(map(key_of, sample.answers))


def _settings(start: Start, sections: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in start.identity.items() if key.startswith(sections)}


def _checksum(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
