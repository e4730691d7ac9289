"""Tells Composer how to split and count our batches.

To Composer a batch is a rank's list of examples, and the microbatch size is a number of tokens.
"""

from composer import DataSpec

from llmft.batches.grouping import extend_to, split_share, taken_apart
from llmft.batches.microbatch import Microbatch
from llmft.batches.sample import Sample
from llmft.data.steps.dealing import StepLoader
from llmft.objectives.language_model import LanguageModel
from llmft.parallel import ranks


def build_data_spec(loader: StepLoader, model: LanguageModel, max_examples: int | None) -> DataSpec:
    """Pass `accumulate_train_batch_on_tokens=True` to the Trainer that gets this."""

    def split(share: list[Sample], budget: float) -> list[Microbatch]:
        """All ranks get equally many microbatches, since each one gathers the weights."""
        layout, max_tokens = model.paths.layout, int(budget)
        if model.objective.adds_up_over_tokens:
            share = [part for example in share for part in taken_apart(example, layout, max_tokens)]
        groups = split_share(share, layout, max_tokens, max_examples)
        groups = extend_to(groups, ranks.largest(len(groups), within_step=True))
        return [
            model.collate(group) | {"is_first": number == 1, "is_last": number == len(groups)}
            for number, group in enumerate(groups, 1)
        ]

    return DataSpec(loader, split_batch=split, get_num_samples_in_batch=_examples, get_num_tokens_in_batch=_tokens)


def _examples(batch: list[Sample] | Microbatch) -> int:
    return batch["num_examples"] if isinstance(batch, dict) else len(batch)


def _tokens(batch: list[Sample] | Microbatch) -> dict:
    """Composer weights a microbatch's loss by the second count."""
    if isinstance(batch, dict):
        return {"total": batch["num_tokens"], "loss_generating": batch["weight"]}
    return {"total": sum(map(len, batch)), "loss_generating": sum(example.num_targets for example in batch)}
