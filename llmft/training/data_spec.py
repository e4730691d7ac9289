"""Tells Composer how to split and count our batches.

To Composer a batch is a rank's list of examples, and the microbatch size is a number of tokens.
"""

from dataclasses import dataclass

from composer import DataSpec

from llmft.batches.grouping import Layout, extend_to, split_share
from llmft.batches.microbatch import Microbatch, collate
from llmft.batches.sample import Sample
from llmft.data.kinds import Kind
from llmft.data.steps.dealing import StepLoader
from llmft.parallel import ranks


@dataclass(frozen=True)
class Splitter:
    layout: Layout
    max_examples: int | None = None
    row_multiple: int = 1
    kind: Kind = Kind.CAUSAL

    def __call__(self, share: list[Sample], max_tokens: float) -> list[Microbatch]:
        """This rank's microbatches. All ranks get equally many, since each microbatch gathers the weights."""
        groups = split_share(share, self.layout, int(max_tokens), self.max_examples)
        groups = extend_to(groups, ranks.largest(len(groups), within_step=True))
        return [
            self.collate(group) | {"is_first": number == 1, "is_last": number == len(groups)}
            for number, group in enumerate(groups, 1)
        ]

    def collate(self, group: list[Sample]) -> Microbatch:
        sequences = [sequence for example in group for sequence in example.sequences]
        return collate(sequences, self.layout, self.row_multiple, self.kind)


def build_data_spec(loader: StepLoader, splitter: Splitter) -> DataSpec:
    """Pass `accumulate_train_batch_on_tokens=True` to the Trainer that gets this."""
    return DataSpec(
        loader, split_batch=splitter, get_num_samples_in_batch=_count_examples, get_num_tokens_in_batch=_count_tokens
    )


def _count_examples(batch: list[Sample] | Microbatch) -> int:
    return batch["num_examples"] if isinstance(batch, dict) else len(batch)


def _count_tokens(batch: list[Sample] | Microbatch) -> dict[str, int]:
    if isinstance(batch, dict):
        return {"total": batch["num_tokens"], "loss_generating": batch["num_targets"]}
    return {"total": sum(map(len, batch)), "loss_generating": sum(example.num_targets for example in batch)}
