"""What a model has made of a microbatch, as an objective reads it. All logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from llmft.batches.microbatch import Microbatch
from llmft.kernels.cross_entropy import FusedCrossEntropy, chunk_size
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.lora.token_rows import has_trained_rows, with_trained_rows
from llmft.runtime import ConfigError


@dataclass(frozen=True)
class Predictions:
    labels: torch.Tensor
    """One for each target, sample by sample."""
    balancing: tuple[float, torch.Tensor] | None
    """The experts' balancing loss, after the weight that the model gives it."""
    _states: torch.Tensor
    """At the targets: the head's input on the fused path, and else the model's own logits."""
    _head: Any
    _paths: FastPaths
    _batch: Microbatch

    @property
    def hidden_states(self) -> torch.Tensor:
        """`[targets, width]`, as the head would get them."""
        if not self._paths.fused_loss:
            raise ConfigError("fused_loss: it is off, so the objective cannot have hidden states; set it to true.")
        return self._states

    @property
    def lengths(self) -> torch.Tensor:
        """`[samples, answers]`: how many targets each answer has."""
        return self._on_device(self._batch["answer_targets"])

    @property
    def numbers(self) -> torch.Tensor:
        return self._on_device(self._batch["numbers"]).float()

    def logprobs(self) -> torch.Tensor:
        """`[samples, answers]`: the sum over each answer's targets."""
        lengths = self.lengths
        return torch.segment_reduce(self.token_logprobs(), "sum", lengths=lengths.flatten()).view(lengths.shape)

    def token_logprobs(self) -> torch.Tensor:
        return -self.per_token(lambda logits, labels: nn.functional.cross_entropy(logits, labels, reduction="none"))

    def per_token(self, function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """The joined results of `function(logits, labels)` on chunks of targets. Backward computes each one again."""

        def of_chunk(states: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return function(self._logits_of(states), labels)

        # A quarter of the rows, since this way holds several fp32 copies of the logits.
        chunks = (whole.split(self._rows_per_chunk() // 4) for whole in (self._states, self.labels))
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in zip(*chunks, strict=True)])

    def cross_entropy(self) -> torch.Tensor:
        """The sum over all targets. Where it can, it takes the gradients on the way, and computes logits only once."""
        head, paths = self._head, self._paths
        if not paths.uses_loss_kernel or not torch.is_grad_enabled():
            return -self.token_logprobs().sum()
        bias = None if head.bias is None else head.bias.to(paths.compute_dtype)
        inputs = self._states.to(paths.compute_dtype), head.weight, bias, self.labels
        own = (head.trained_rows, head.trained_ids) if has_trained_rows(head) else ()
        return FusedCrossEntropy.apply(*inputs, paths.logit_transform, paths.loss_kernel, self._rows_per_chunk(), *own)

    def logits(self) -> torch.Tensor:
        """All at once, so only for a few targets."""
        return self._logits_of(self._states)

    def _logits_of(self, states: torch.Tensor) -> torch.Tensor:
        if (transform := self._paths.logit_transform) is None:
            return states.float()
        raw = nn.functional.linear(states, self._head.weight, self._head.bias)
        return transform(with_trained_rows(self._head, states, raw))

    def _rows_per_chunk(self) -> int:
        vocab_size = self._head.out_features if self._paths.fused_loss else self._states.shape[-1]
        return chunk_size(vocab_size, self._batch["input_ids"].numel(), self._states.device)

    def _on_device(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values).to(self._states.device, non_blocking=True)
