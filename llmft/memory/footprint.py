"""Estimates a rank's memory, in bytes, from a model's shapes and its plan."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch

from llmft.activations.tiles import TILES
from llmft.hardware.device_memory import outside_the_allocator
from llmft.hardware.gpu_speeds import H100_FLOPS
from llmft.kernels import cross_entropy
from llmft.memory.budget import Budget
from llmft.memory.shapes import Shapes, Weights
from llmft.optim.streamed import PIECES_AT_ONCE, VALUES_A_PIECE
from llmft.sharding.plan import FSDPPlan

# Without the compiler, norms and activation functions keep their intermediate results too.
_UNCOMPILED = 1.6
# In the model's widths: the gradients around attention, with its kernel's own sums in fp32.
_ATTENTION_WORK = 9
# One is on its way to or from the host while a block computes with the other.
_INPUTS_UNDER_WAY = 2


@dataclass(frozen=True)
class Footprint:
    shapes: Shapes
    plan: FSDPPlan
    device: torch.device
    state_bytes: float
    """The optimizer's, for each trained value."""
    longest: int
    is_compiled: bool
    has_fused_loss: bool = True
    keeps_attention_scores: bool = False
    narrows_stream: bool = False
    flops: float = H100_FLOPS
    """The slowest rank's."""
    host_memory: float = math.inf
    """What each rank may take of the host, before the model is loaded."""
    teacher: "Footprint | None" = None
    answers: int = 1
    """An example has a sequence for each."""
    has_tiles: bool = True
    is_packed: bool = True
    is_on_kernels: bool = False
    """Whether our kernels leave the compiler little to do in the blocks."""

    @property
    def is_lean(self) -> bool:
        """Whether norms, activation functions and the loss keep no intermediate results."""
        return self.is_compiled or self.is_on_kernels

    @property
    def largest(self) -> int:
        """A rank's tokens of the largest example."""
        return math.ceil(self.answers * self.longest / self.plan.dims.context)

    def with_examples_of(self, longest: int) -> Self:
        return replace(self, longest=longest, teacher=self.teacher and self.teacher.with_examples_of(longest))

    def with_context(self, size: int) -> Self:
        return replace(
            self, plan=self.plan.with_context(size), teacher=self.teacher and self.teacher.with_context(size)
        )

    def exactly(self, budget: Budget) -> float:
        """`training`, for a microbatch that no example exceeds."""
        own = self.with_examples_of(min(self.longest, budget.tokens * self.plan.dims.context))
        return replace(own, answers=1).training(budget)

    @property
    def weights(self) -> float:
        return self.shapes.total.size() / self.plan.dims.shards + (self.teacher.weights if self.teacher else 0)

    @property
    def gradients(self) -> float:
        return 4 * self.shapes.total.trained / self.plan.dims.shards

    @property
    def optimizer(self) -> float:
        return self.state_bytes * self.shapes.total.trained / self.plan.dims.shards

    @property
    def outside_the_allocator(self) -> float:
        return outside_the_allocator(self.plan.dims.world_size)

    @property
    def resident(self) -> float:
        """What stays on the device between steps."""
        return self.weights + self.gradients + self.optimizer if self.plan.offload == "none" else 0

    @property
    def in_files(self) -> float:
        return self.weights + self.optimizer if self.plan.offload == "nvme" else 0

    @property
    def flops_a_token(self) -> float:
        shapes = self.shapes
        # Two each for the output, the input's gradient and, where the weight trains, its own.
        in_block = shapes.block_products * (4 + 2 * (shapes.block.frozen_bytes == 0))
        in_head = shapes.vocabulary * shapes.width * (4 + 2 * (shapes.head.frozen_bytes == 0))
        # A teacher has the output alone.
        teaching = self.teacher.flops_a_token / 2 if self.teacher else 0
        return max(shapes.block_count, 1) * in_block + self.mixing_flops + in_head + teaching

    @property
    def mixing_flops(self) -> float:
        """Doubled, since it runs at about half the speed of the other products. A token sees half of its example."""
        return 2 * 12 * sum(width * min(span, self.longest / 2) for width, span in self.shapes.mixers)

    def fullest(self, budget: Budget) -> Budget:
        """An example that is longer than the budget is a microbatch all the same."""
        return budget if budget.tokens >= self.largest else replace(budget, tokens=self.largest)

    def on_host(self, budget: Budget) -> float:
        offloaded = self.weights + self.gradients + self.optimizer - self.resident - self.in_files
        return offloaded + budget.offloaded * self.offloaded_input(budget)

    def offloaded_input(self, budget: Budget) -> int:
        return int(self._block_input(self.fullest(budget)))

    def training(self, budget: Budget) -> float:
        """The peak on top of `resident`: at the loss, in the last block's backward pass, or at the pass's end."""
        budget, shapes, size = self.fullest(budget), self.shapes, self._size
        whole = max(shapes.block_count, 1) - budget.recomputed
        kept = whole * (self._block_activations(budget) + (0 if self.is_compiled else self._casts(shapes.block)))
        kept += (budget.recomputed - max(0, budget.offloaded - _INPUTS_UNDER_WAY)) * self._block_input(budget)
        kept += budget.tokens * size * sum(width for width, _ in shapes.mixers[: budget.keeping_attention])
        head_gradient = size * shapes.head.trained
        at_loss = kept + self._casts(shapes.head) + head_gradient + self._loss(budget)
        # Autograd holds a tied head's gradient until the embedding's arrives, and FSDP until the end.
        held = head_gradient if self.plan.strategy else 4 * shapes.head.trained * shapes.is_tied
        again = (0 if whole else self._block_activations(budget)) + self._block_work(budget)
        again = self._tiled_block(budget) if budget.is_tiled else again
        at_block = kept + held + again + self._casts(shapes.block) + self._reduction(shapes.block)
        at_end = self._reduction(shapes.root) if self.plan.strategy else held + 4 * shapes.embedding.trained
        at_end += self._gathered() * self.plan.keeps_gathered_weights
        return max(self._gathered() + max(at_loss, at_block) + self._teaching(budget), at_end, self._update())

    def evaluation(self, budget: Budget) -> float:
        budget = self.fullest(budget)
        at_loss = self._casts(self.shapes.head) + self._loss(budget)
        at_block = self._block_activations(budget) + self._casts(self.shapes.block)
        return self._gathered() + max(at_loss, at_block) + self._teaching(budget)

    def _teaching(self, budget: Budget) -> float:
        return self.teacher.evaluation(budget) if self.teacher else 0

    @property
    def _size(self) -> int:
        return self.plan.compute_dtype.itemsize

    @property
    def _is_frozen(self) -> bool:
        return self.shapes.block.frozen_bytes > 0

    def _block_input(self, budget: Budget) -> float:
        # Autocast alone leaves the stream between blocks in the embedding's own dtype.
        is_fp32 = self.plan.strategy is None and not self.shapes.embedding.frozen_bytes and not self.narrows_stream
        return budget.tokens * self.shapes.width * (4 if is_fp32 else self._size)

    def _block_activations(self, budget: Budget) -> float:
        saved, redone = self.shapes.saved_values, self.shapes.redone_values
        values = saved if self.is_compiled else (saved + redone) * (1 if self.is_on_kernels else _UNCOMPILED)
        if self.is_on_kernels and not self.is_compiled and self._is_frozen:
            # An adapter does not keep a gate's output, nor in bf16 a norm's.
            values -= redone if self.plan.compute_dtype == torch.bfloat16 else self.shapes.widest_values
        return budget.tokens * self._size * values + self._block_input(budget) + self._scores(budget)

    def _tiled_block(self, budget: Budget) -> float:
        """It is not compiled. Its peak is in attention's backward pass, or in that of a tile."""
        shapes, tile = self.shapes, replace(budget, tokens=math.ceil(budget.tokens / TILES))
        in_tile = _UNCOMPILED * (self._block_activations(tile) + self._block_work(tile))
        a_width = budget.tokens * self._size * shapes.width
        saved = budget.tokens * self._size * (shapes.saved_values - shapes.mlp_values) + 3 * a_width
        return saved + max(_ATTENTION_WORK * a_width, 3 * a_width + in_tile) + 1.5 * self._scores(budget)

    def _scores(self, budget: Budget) -> float:
        count = budget.tokens * self.longest * self.shapes.attention_heads * self.keeps_attention_scores
        return count * (2 * self._size if self.is_compiled else 4 + self._size)

    def _block_work(self, budget: Budget) -> float:
        redone = self.shapes.widest_values * self.is_lean
        gradients = budget.tokens * self._size * (self.shapes.widest_values + redone + 4 * self.shapes.width)
        return gradients + self._scores(budget) / 2 + self._size * self.shapes.decoded_values

    def _loss(self, budget: Budget) -> float:
        vocabulary, size = self.shapes.vocabulary, self._size
        rows = min(budget.tokens, cross_entropy.chunk_size(vocabulary, budget.tokens, self.device))
        # A GPU's kernel writes the gradient over the logits.
        copies = 1 if self.device.type == "cuda" else 2
        logits = rows * vocabulary * (copies * size if self.is_lean else size + 13)
        unfused = 0 if self.has_fused_loss else 3 * budget.tokens * vocabulary * size
        return logits + unfused + 4 * self._block_input(budget)

    def _casts(self, weights: Weights) -> float:
        """Autocast's copies, which backward needs. Under FSDP the gathered weights are those."""
        return self._size * weights.trained if self.plan.strategy is None and self._size < 4 else 0

    def _gathered(self) -> float:
        if self.plan.strategy is None:
            return 0
        shapes, block = self.shapes, self.shapes.block.size(self._size)
        blocks = block * (1 if self.plan.frees_gathered_blocks else shapes.block_count)
        arriving = 3 * block if self.plan.dims.shards > 1 else 0
        fetched = 0 if self.plan.offload == "none" else shapes.block.size() / self.plan.dims.shards
        return shapes.root.size(self._size) + blocks + arriving + fetched

    def _reduction(self, unit: Weights) -> float:
        """A unit's gradients on their way into the running sum."""
        if self.plan.strategy is None:
            return 4 * unit.trained
        shard_copies = 1 if self.plan.offload == "none" else 2
        # The buffers of the block before are still there.
        return (unit.trained + self.shapes.block.trained / 2) * (4 + 4 * shard_copies / self.plan.dims.shards)

    def _update(self) -> float:
        largest = min(VALUES_A_PIECE, self.shapes.total.trained)
        return 0 if self.plan.offload == "none" else PIECES_AT_ONCE * largest * (8 + self.state_bytes)
