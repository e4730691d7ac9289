"""Tells Composer how to split and count our batches.

To Composer a batch is a rank's list of examples, and the microbatch size is a number of tokens.
"""

from composer import DataSpec

from llmft.batches.microbatch import Microbatch
from llmft.batches.sample import Sample
from llmft.data.steps.dealing import StepLoader
from llmft.objectives.language_model import LanguageModel


def build_data_spec(loader: StepLoader, model: LanguageModel, max_examples: int | None) -> DataSpec:
    """Pass `accumulate_train_batch_on_tokens=True` to the Trainer that gets this."""

    def split(share: list[Sample], budget: float) -> list[Microbatch]:
        groups, step = model.groups(share, int(budget), max_examples), Microbatch()
        if answers := range(len(model.objective.answers)):
            own = [sum(each.num_targets for sample in share for each in sample.answers[answer]) for answer in answers]
            count, *targets = loader.dims.over_the_step([len(share), *own])
            step["mean_lengths"] = [total / count if count else 1 for total in targets]
        return [
            model.collate(group) | step | {"is_first": number == 1, "is_last": number == len(groups)}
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
