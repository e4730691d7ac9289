"""What the checks share: made-up examples, the model's logits on them, and a verdict that all ranks agree on."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from llmft.batches.microbatch import Layout, Microbatch
from llmft.batches.sample import Sample, TokenSequence
from llmft.hardware.device_memory import is_out_of_driver_memory
from llmft.model.checks.routes import pinned_routes
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.forward.network import Network
from llmft.parallel import ranks
from llmft.runtime import RunError, first_line
from llmft.sharding.apply import abandon_passes

# Relative RMS differences. In bf16 two right kernels differ by a few percent after many layers, so comparisons
# can only catch gross faults there. The checks that need no tolerance catch the subtle ones.
ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.1, torch.float16: 0.05}
# Of a long example, only this many positions at each end are compared.
_ENDS = 16


class CheckFailed(Exception):
    """A fast path would change the result. The message says why."""


class _FailedElsewhere(Exception):
    """Another rank has left the check. The message is its problem."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


def problem_of(check: Callable[[], object]) -> str | None:
    """Run a check on every rank, and return what the first rank to fail it found.

    A rank may fail at any point between two passes: the others hear of it before they begin the next.
    """
    problem = None
    try:
        check()
    except _FailedElsewhere as failure:
        return str(failure)
    except CheckFailed as failure:
        problem = str(failure)
    except torch.OutOfMemoryError:
        raise
    # A model that does not expect the fast path's arguments may raise anything.
    except Exception as error:
        if is_out_of_driver_memory(error):
            raise
        problem = f"trying it raised {type(error).__name__}: {first_line(error)}"
        try:
            # If it was within a pass and on this rank alone, the others wait there and will never come.
            ranks.largest(True, within_step=True)
        except RunError:
            raise RunError(f"model: a start-up check has failed on rank {ranks.rank()} alone, as {problem}.") from error
        return ranks.first_reported(problem)
    return _first_problem(problem)


def _first_problem(own: str | None) -> str | None:
    return ranks.first_reported(own) if ranks.largest(own is not None) else None


def difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The RMS difference, relative to the RMS of `expected`. Infinite if it is not a number."""
    gap = torch.linalg.vector_norm(actual.float() - expected.float())
    return (gap / torch.linalg.vector_norm(expected.float()).clamp(min=1e-30)).nan_to_num(torch.inf).item()


@dataclass(frozen=True)
class Probe:
    """Runs the model on the same made-up examples on every rank, with the paths that are on trial."""

    model: Network
    device: torch.device
    paths: FastPaths
    pins_routes: bool = False
    _random: np.random.RandomState = field(default_factory=lambda: np.random.RandomState(0))

    @property
    def rounding(self) -> float:
        return ROUNDING[self.paths.compute_dtype]

    def on(self, **changes: Any) -> Self:
        return replace(self, paths=replace(self.paths, **changes))

    @property
    def steady(self) -> Self:
        """To compare two kernels by. In 16 bits, rounding alone sends tokens to other experts, and so all astray."""
        return replace(self, pins_routes=self.paths.compute_dtype != torch.float32)

    def example(self, length: int) -> TokenSequence:
        # Special tokens, which some models treat apart, lie at the ends of a vocabulary.
        vocab_size = self.model.config.get_text_config().vocab_size
        ids = self._random.randint(vocab_size // 8, vocab_size - vocab_size // 8, max(2, length))
        return self.model.kind.made_up(ids, length)

    def run(self, batch: Microbatch) -> dict[str, Any]:
        if (problem := _first_problem(None)) is not None:
            raise _FailedElsewhere(problem)
        with self.model.trying(self.paths), pinned_routes(self.model) if self.pins_routes else contextlib.nullcontext():
            try:
                return self.model(self.on_device(batch))
            except Exception:
                # Or the optimizer would be built on the gathered weights, which do not train.
                abandon_passes(self.model)
                raise

    def on_device(self, batch: Microbatch) -> Any:
        return {name: value.to(self.device) if torch.is_tensor(value) else value for name, value in batch.items()}

    def logits(
        self, examples: Sequence[TokenSequence], layout: Layout = Layout.SINGLE, pad_id: int = 0
    ) -> list[torch.Tensor]:
        """Each example's logits, from one microbatch of them all."""
        kind = self.model.kind
        batch = kind.collate([Sample((example,)) for example in examples], layout)
        lengths = [len(kind.as_row(example)["labels"]) for example in examples]
        if layout is Layout.PACKED:
            starts = batch["boundaries"][:-1].tolist()
        else:
            batch["input_ids"][batch["attention_mask"] == 0] = pad_id
            starts = [row * batch["labels"].shape[1] for row in range(len(examples))]
        kept = [[at for at in range(length) if not _ENDS <= at < length - _ENDS] for length in lengths]
        positions = torch.tensor([start + at for start, ats in zip(starts, kept, strict=True) for at in ats])
        batch |= {"target_positions": positions, "target_ids": batch.pop("labels")}
        return list(self.run(batch)["logits"].split([len(ats) for ats in kept]))

    def agree(self, actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
        return all(difference(ours, theirs) <= self.rounding for ours, theirs in zip(actual, expected, strict=True))
