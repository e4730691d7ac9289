"""What the checks share: made-up examples, the model's logits on them, and a verdict that all ranks agree on."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from llmft.batches.grouping import Layout
from llmft.batches.microbatch import Microbatch, collate
from llmft.batches.sample import TokenSequence
from llmft.data.kinds import Kind, MaskedSequence, joined, source_and_target
from llmft.hardware.device_memory import is_out_of_driver_memory
from llmft.objectives.language_model import LanguageModel
from llmft.parallel import ranks
from llmft.runtime.errors import RunError, first_line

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


@contextlib.contextmanager
def setting(owner: object, name: str, value: object) -> Iterator[None]:
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


class Probe:
    """Runs the model on the same made-up examples on every rank."""

    def __init__(self, model: LanguageModel, device: torch.device):
        self.model = model
        self.device = device
        self.rounding = ROUNDING[model.compute_dtype]
        self._random = np.random.RandomState(0)

    def example(self, length: int) -> TokenSequence:
        # Special tokens, which some models treat apart, lie at the ends of a vocabulary.
        vocab_size = self.model.config.get_text_config().vocab_size
        ids = self._random.randint(vocab_size // 8, vocab_size - vocab_size // 8, max(2, length))
        if self.model.kind is Kind.SEQ2SEQ:
            return joined(*np.array_split(ids, 2))
        return (MaskedSequence if self.model.kind is Kind.MASKED else TokenSequence)(ids[:length], ids[:length])

    def run(self, batch: Microbatch) -> dict[str, Any]:
        if (problem := _first_problem(None)) is not None:
            raise _FailedElsewhere(problem)
        return self.model(self.on_device(batch))

    def on_device(self, batch: Microbatch) -> Microbatch:
        return {name: value.to(self.device) if torch.is_tensor(value) else value for name, value in batch.items()}

    def logits(
        self, examples: Sequence[TokenSequence], layout: Layout = Layout.SINGLE, pad_id: int = 0
    ) -> list[torch.Tensor]:
        """Each example's logits, from one microbatch of them all."""
        batch = collate(examples, layout, kind=self.model.kind)
        labels, lengths = batch.pop("labels"), list(map(len, examples))
        if self.model.kind is Kind.SEQ2SEQ:
            batch["target_ids"], lengths = labels, [len(source_and_target(example)[1]) for example in examples]
        if layout is Layout.PACKED:
            starts = batch["boundaries"][:-1].tolist()
        else:
            batch["input_ids"][batch["attention_mask"] == 0] = pad_id
            starts = [row * labels.shape[1] for row in range(len(examples))]
        kept = [[at for at in range(length) if not _ENDS <= at < length - _ENDS] for length in lengths]
        batch["target_positions"] = torch.tensor(
            [start + at for start, ats in zip(starts, kept, strict=True) for at in ats]
        )
        return list(self.run(batch)["logits"].split([len(ats) for ats in kept]))

    def agree(self, actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
        return all(difference(ours, theirs) <= self.rounding for ours, theirs in zip(actual, expected, strict=True))
