"""Composer's Trainer, able to run a step or an evaluation again. This file has every private name of Composer's."""

import contextlib
import datetime
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import composer
import torch
from composer import Event
from composer.core import TrainerMode
from composer.utils import collect_env

from llmft.batches.microbatch import Microbatch
from llmft.hardware.host_tensors import pinned
from llmft.hardware.readback import Readback
from llmft.parallel import ranks
from llmft.parallel.dims import ParallelDims
from llmft.runtime import RunError
from llmft.runtime.errors import Retry
from llmft.training.algorithms.auto_microbatching import AutoMicrobatching

Result = TypeVar("Result")


def look_up_the_cpu() -> None:
    """Composer's Trainer asks for its name, which takes another process a second and is then remembered."""
    threading.Thread(target=collect_env.get_cpu_model, daemon=True).start()


class TaskEvaluator(composer.Evaluator):
    """It has Composer's schedule, and a loop of its own."""

    def __init__(self, label: str, eval_interval: Any, evaluate: Callable[[int], None]):
        super().__init__(
            label=label, dataloader=[], metric_names=[], eval_interval=eval_interval, device_eval_microbatch_size=1
        )
        self.evaluate = evaluate


class Trainer(composer.Trainer):
    """An event cannot catch an error, so these overrides do it for the algorithms.

    They also keep Composer from waiting for the update, so that the host prepares the next step while that runs.
    """

    def __init__(self, dims: ParallelDims, **arguments: Any):
        self._dims = dims
        super().__init__(**arguments)

    def _train_loop(self) -> None:
        self.state.__class__ = _SettledState
        super()._train_loop()

    def _iter_dataloader(self, trainer_mode: TrainerMode) -> Iterator[Any]:
        """All ranks have equally many steps, so they need not ask each other whether one has run out."""
        loader, length, trains = self.state.dataloader, self.state.dataloader_len, trainer_mode == TrainerMode.TRAIN
        assert loader is not None
        shares = itertools.islice(loader, None if length is None else length.value)
        while True:
            if trains:
                self.engine.run_event(Event.BEFORE_DATALOADER)
            if (share := next(shares, None)) is None:
                break
            yield share
        if trains:
            # A profiler waits for the end of what has begun.
            self.engine.run_marker_only_event(Event.AFTER_DATALOADER)

    def _train_batch(self, use_grad_scaling: bool) -> None:  # type: ignore[override]
        """Given the losses, Composer would read them from the device."""
        self._loss_names: list[str] = []
        super()._train_batch(use_grad_scaling)
        if not self._loss_names:
            raise RunError(
                f"optimizer: {type(self.state.optimizers[0]).__name__}.step has not called its closure, which runs "
                "forward and backward; call it first, under torch.enable_grad()."
            )
        means = (self._loss_sums.result() / ranks.world_size()).tolist()
        self.state.total_loss_dict = dict(zip(self._loss_names, means, strict=True))
        self.logger.log_metrics(self.state.total_loss_dict)

    def _train_microbatches(
        self, microbatches: Sequence[Any], total_loss_dict: dict[str, torch.Tensor], ddp_sync: bool = True
    ) -> torch.Tensor:
        # This runs inside the optimizer's closure, so a failed attempt never reaches the update.
        share = self.state.batch
        while True:
            with contextlib.suppress(Retry):
                return self._attempt(functools.partial(self._accumulate_gradients, microbatches))
            self.state.batch = share
            assert self._train_data_spec is not None
            assert self.state.device_train_microbatch_size is not None
            microbatches = self._train_data_spec.split_batch(share, self.state.device_train_microbatch_size)

    def _accumulate_gradients(self, microbatches: Sequence[Microbatch]) -> torch.Tensor:
        """Returns this rank's loss, on the host."""
        state, share = self.state, self.state.batch
        self.engine.run_event(Event.BEFORE_TRAIN_BATCH)
        state.optimizers[0].zero_grad(set_to_none=True)
        [weight] = self._dims.over_the_step([sum(microbatch["weight"] for microbatch in microbatches)])
        losses: dict[str, torch.Tensor] = {}
        for number, microbatch in enumerate(microbatches, 1):
            state.batch = state.device.batch_to_device(pinned(microbatch) if state.device.name == "gpu" else microbatch)
            # FSDP's average over the ranks cancels their number.
            weighted = self._train_microbatch(False, weight / self._dims.data_ranks, number == len(microbatches))
            losses |= {name: loss.float() + losses.get(name, 0) for name, loss in weighted.items()}
        state.batch, own_loss = share, Readback(losses["total"])
        self.engine.run_event(Event.AFTER_TRAIN_BATCH)
        # Only now is it known that no rank has run out of memory. An optimizer's later calls are at other weights.
        if not self._loss_names:
            self._loss_names = [f"loss/train/{name}" for name in losses]
            self._loss_sums = Readback.of_sum_over_ranks(torch.stack(list(losses.values())))
        return own_loss.result()

    def _accumulate_time_across_ranks(
        self, num_samples: float, num_tokens: int, batch_time: datetime.timedelta
    ) -> tuple[int, int, datetime.timedelta]:
        own_seconds = batch_time.total_seconds() if self._dims.data_rank == 0 else 0
        samples, tokens, seconds = self._dims.over_the_step([num_samples, num_tokens, own_seconds])
        return int(samples), int(tokens), datetime.timedelta(seconds=seconds)

    def _eval_loop(self, evaluator: composer.Evaluator, metrics: Any, subset_num_batches: int | None = None) -> None:
        if isinstance(evaluator, TaskEvaluator):
            return evaluator.evaluate(self.state.timestamp.batch.value)
        state, evaluate = self.state, super()._eval_loop
        loader, label, length = state.dataloader, state.dataloader_label, state.dataloader_len
        while True:
            with contextlib.suppress(Retry):
                return self._attempt(functools.partial(evaluate, evaluator, metrics, subset_num_batches))
            state.set_dataloader(loader, label)
            if length is not None:
                state.dataloader_len = length
            evaluator.dataloader.dataloader.next_step = 0  # type: ignore[union-attr]

    def _attempt(self, work: Callable[[], Result]) -> Result:
        for algorithm in self.state.algorithms:
            if isinstance(algorithm, AutoMicrobatching):
                return algorithm.attempt(self.state, work)
        return work()


class _SettledState(composer.State):
    @functools.cached_property
    def fsdp_enabled(self) -> bool:
        """Composer would search all of the model's modules again at each step."""
        return super().fsdp_enabled
