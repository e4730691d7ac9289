"""What a model has made of a microbatch, as an objective reads it. All logits never exist at once."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from llmft.batches.microbatch import OWN_INPUT, Microbatch
from llmft.kernels.cross_entropy import (
    Chunks,
    CrossEntropyKernel,
    LogitTransform,
    SummedLoss,
    TokenLosses,
    chunk_edges,
    chunk_size,
)
from llmft.model.forward.compiling import compiled
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.lora.token_rows import has_trained_rows, with_trained_rows
from llmft.parallel.context import ContextGroup
from llmft.runtime import ConfigError


class Part(NamedTuple):
    """Where ranks share a row, each has the states of some targets. An objective gets the results of all."""

    context: ContextGroup
    targets: torch.Tensor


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
    _part: Part | None = None

    @property
    def hidden_states(self) -> torch.Tensor:
        """`[targets, width]`, as the head would get them."""
        if not self._paths.fused_loss:
            raise ConfigError("fused_loss: it is off, so the objective cannot have hidden states; set it to true.")
        return self._joined(self._states)

    @property
    def lengths(self) -> torch.Tensor:
        """`[samples, answers]`: how many targets each answer has."""
        return self._on_device(self._batch["answer_targets"])

    @property
    def numbers(self) -> torch.Tensor:
        return self._on_device(self._batch["numbers"]).float()

    @property
    def mean_lengths(self) -> list[float]:
        """Each answer's count of targets, on average over the whole step."""
        return self._batch.get("mean_lengths") or [1.0] * len(self._batch["answer_targets"][0])

    @property
    def reference_logprobs(self) -> torch.Tensor:
        """`[samples, answers]`, or zeros if the objective needs no reference."""
        return self._on_device(self._batch["references"], torch.float64)

    @property
    def scores(self) -> torch.Tensor:
        """`[sequences, scores]`, from a model that scores."""
        return self._joined(self._states.float())

    @property
    def classes(self) -> torch.Tensor:
        """`[samples, scores]`: which of them a row with several labels has."""
        rows = [[each in own for each in range(self._states.shape[1])] for own in self._batch["classes"]]
        return self._on_device(rows)

    @property
    def inputs(self) -> dict[str, Any]:
        """The objective's own."""
        return {name.removeprefix(OWN_INPUT): own for name, own in self._batch.items() if name.startswith(OWN_INPUT)}

    def at_temperature(self, temperature: float) -> "Predictions":
        if (own := self._paths.logit_transform) is None:
            return replace(self, _states=self._states.float() / temperature) if temperature != 1 else self
        transform = LogitTransform(own.scale / temperature, own.cap and own.cap / temperature)
        return replace(self, _paths=replace(self._paths, logit_transform=transform))

    def logprobs(self) -> torch.Tensor:
        """`[samples, answers]`: the sum over each answer's targets, in fp64, since objectives take differences."""
        return _by_answer(self.token_logprobs(), self.lengths)

    def with_logprobs(self, losses_of: Callable[[torch.Tensor, slice], torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The sum of `losses_of(logprobs, samples)` over slices of the samples, and `logprobs()` without a gradient.

        Where it can, it takes the gradients on the way, and computes logits only once.
        """
        firsts = {start: number for number, start in enumerate(itertools.accumulate(self._counts, initial=0))}
        are_whole = (
            self._part is None and firsts.keys() >= set(self._edges(self._rows_per_chunk())) and all(self._counts)
        )
        if not (are_whole and self._paths.uses_loss_kernel and torch.is_grad_enabled()):
            return losses_of(logprobs := self.logprobs(), slice(None)).sum(), logprobs.detach()
        lengths, found = self.lengths, []

        def weigh(rows: slice, losses: torch.Tensor) -> torch.Tensor:
            own = lengths[samples := slice(firsts[rows.start], firsts[rows.stop])]
            found.append(_by_answer(-losses, own))
            with torch.enable_grad():
                logprobs = found[-1].detach().requires_grad_()
                [slopes] = torch.autograd.grad(losses_of(logprobs, samples).sum(), logprobs)
            return -slopes.flatten().float().repeat_interleave(own.flatten(), output_size=len(losses))

        *inputs, chunks = self._fused(self.labels, self._paths.loss_kernel, self._rows_per_chunk())
        carrier = SummedLoss.apply(*inputs, replace(chunks, weigh=weigh))
        return losses_of(logprobs := torch.cat(found), slice(None)).sum() + (carrier - carrier.detach()), logprobs

    def token_logprobs(self) -> torch.Tensor:
        if not self._paths.uses_loss_kernel:
            return -self.per_token(
                lambda logits, labels, *_: nn.functional.cross_entropy(logits, labels, reduction="none")
            )
        *inputs, chunks = self._fused(self._own_labels, self._paths.loss_kernel, self._rows_per_chunk())
        return -self._joined(
            TokenLosses.apply(*inputs, chunks) if torch.is_grad_enabled() else chunks.sweep(inputs, [False] * 4)[0]
        )

    def per_token(self, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        """The joined results of `function(logits, labels)` on chunks of targets. Backward computes each one again.

        With a teacher, `function` gets that one's logits too.
        """

        def of_chunk(states: torch.Tensor, rows: slice) -> torch.Tensor:
            return _of_raw(function, labels[rows], *self._with_the_teachers(self._raw(states), rows))

        # A quarter of the rows, since this way holds several fp32 copies of the logits.
        size, labels = self._rows_per_chunk() // 4, self._own_labels
        chunks = ((states, slice(at * size, (at + 1) * size)) for at, states in enumerate(self._states.split(size)))
        return self._joined(torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]))

    def summed(self, function: Callable[..., torch.Tensor]) -> torch.Tensor:
        """The sum of `per_token`'s results. Where it can, it takes the gradients on the way, and is compiled."""
        if not self._paths.uses_loss_kernel or not torch.is_grad_enabled():
            return self.per_token(function).sum()
        apply, labels = compiled(_of_raw) if self._paths.compiled else _of_raw, self._own_labels

        def kernel(raw: torch.Tensor, rows: torch.Tensor, *unused: Any) -> Any:
            raws, transforms = self._with_the_teachers(raw.requires_grad_(), rows)
            with torch.enable_grad():
                losses = apply(function, labels[rows], raws, transforms)
                return losses.detach(), torch.autograd.grad(losses.sum(), raw)[0]

        numbers = torch.arange(len(labels), device=labels.device)
        return self._sum(numbers, kernel, self._rows_per_chunk() // (2 if self._paths.compiled else 4))

    def cross_entropy(self) -> torch.Tensor:
        """The sum over all targets. Where it can, it takes the gradients on the way, and computes logits only once."""
        if not self._paths.uses_loss_kernel or not torch.is_grad_enabled():
            return -self.token_logprobs().sum()
        return self._sum(self._own_labels, self._paths.loss_kernel, self._rows_per_chunk())

    def logits(self) -> torch.Tensor:
        """All at once, so only for a few targets."""
        return self._joined(self._transform(self._raw(self._states)))

    @property
    def _own_labels(self) -> torch.Tensor:
        return self.labels if self._part is None else self.labels[self._part.targets]

    def _joined(self, values: torch.Tensor) -> torch.Tensor:
        return values if self._part is None else self._part.context.joined(values, self._part.targets, len(self.labels))

    def _sum(self, labels: torch.Tensor, kernel: CrossEntropyKernel, rows: int) -> torch.Tensor:
        total = SummedLoss.apply(*self._fused(labels, kernel, rows))
        return total if self._part is None else self._part.context.summed(total)

    @property
    def _transform(self) -> LogitTransform:
        return self._paths.logit_transform or LogitTransform()

    def _raw(self, states: torch.Tensor) -> torch.Tensor:
        """The head's output."""
        if not self._paths.fused_loss:
            return states
        return with_trained_rows(self._head, states, nn.functional.linear(states, self._head.weight, self._head.bias))

    def _with_the_teachers(self, raw: torch.Tensor, rows: Any) -> tuple[list[torch.Tensor], list[LogitTransform]]:
        if (teacher := self._batch.get("teacher")) is None:
            return [raw], [self._transform]
        return [raw, teacher._raw(teacher._states[rows])], [self._transform, teacher._transform]  # noqa: SLF001

    def _fused(self, labels: torch.Tensor, kernel: CrossEntropyKernel, rows: int) -> tuple[Any, ...]:
        head, dtype = self._head, self._paths.compute_dtype
        own_rows, own_ids = (head.trained_rows, head.trained_ids) if has_trained_rows(head) else (None, None)
        bias = None if head.bias is None else head.bias.to(dtype)
        return (
            self._states.to(dtype),
            head.weight,
            bias,
            own_rows,
            labels,
            Chunks(self._transform, kernel, self._edges(rows), own_ids),
        )

    @property
    def _counts(self) -> list[int]:
        return [sum(answers) for answers in self._batch.get("answer_targets", ())]

    def _edges(self, rows: int) -> list[int]:
        """Chunks end with a sample where it has answers to compare. The reference's then round as the model's do."""
        compares = len(self._batch.get("answer_targets", [[]])[0]) > 1 and self._part is None
        return chunk_edges(self._counts if compares else [len(self._states)], rows)

    def _rows_per_chunk(self) -> int:
        vocab_size = self._head.out_features if self._paths.fused_loss else self._states.shape[-1]
        tokens = self._batch["input_ids"].numel() // (1 if self._part is None else self._part.context.size)
        return chunk_size(vocab_size, tokens, self._states.device)

    def _on_device(self, values: list[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype).to(self._states.device, non_blocking=True)


def _by_answer(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    so_far = nn.functional.pad(values.double().cumsum(0), (1, 0))
    return so_far[nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))].diff().view(lengths.shape)


def _of_raw(function: Any, labels: torch.Tensor, raws: list[torch.Tensor], transforms: list[LogitTransform]) -> Any:
    logits, *teachers = [transform(raw) for raw, transform in zip(raws, transforms, strict=True)]
    return function(logits, labels, *teachers)
