"""Composer's Trainer, able to run a step or an evaluation again. This file has every private name of Composer's."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from unittest import mock

import composer
import torch
from composer.utils import dist

from llmft.algorithms import AutoMicrobatching
from llmft.algorithms.retry import Retry

Result = TypeVar("Result")


class Trainer(composer.Trainer):
    """An event cannot catch an error, so these overrides do it for the algorithms."""

    def _train_loop(self) -> None:
        """Without two of Composer's chores, for which the GPU would wait milliseconds at each step."""
        self.state.__class__ = _SettledState
        with _without_collectives() if dist.get_world_size() == 1 else contextlib.nullcontext():
            super()._train_loop()

    def _train_microbatches(
        self, microbatches: Sequence[Any], total_loss_dict: dict[str, torch.Tensor], ddp_sync: bool = True
    ) -> torch.Tensor:
        # This runs inside the optimizer's closure, so a failed attempt never reaches the update.
        share, train = self.state.batch, super()._train_microbatches
        while True:
            with contextlib.suppress(Retry):
                return self._attempt(functools.partial(train, microbatches, total_loss_dict, ddp_sync))
            self.state.batch = share
            for loss in total_loss_dict.values():
                loss.zero_()
            assert self._train_data_spec is not None
            assert self.state.device_train_microbatch_size is not None
            microbatches = self._train_data_spec.split_batch(share, self.state.device_train_microbatch_size)

    def _eval_loop(self, evaluator: composer.Evaluator, metrics: Any, subset_num_batches: int | None = None) -> None:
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


def _without_collectives() -> contextlib.AbstractContextManager[Any]:
    """A lone rank's change nothing, but gloo takes each of Composer's counts through the host and back."""
    return mock.patch.multiple(dist, all_reduce=lambda *args, **kwargs: None, broadcast=lambda *args, **kwargs: None)
