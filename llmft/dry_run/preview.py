"""A dataset as `llmft inspect` shows it."""

import itertools
import json
import re
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from llmft.batches.sample import IGNORED, Sample, TokenSequence, trained_on
from llmft.data.sets import Data, one_epoch
from llmft.data.shape.answers import ObjectiveKeys
from llmft.data.store.dataset import Dataset
from llmft.kinds import Kind
from llmft.kinds.masked import MaskedSequence, Masking
from llmft.runtime import say

_EXAMPLES_OF_SHARDS = 10_000
_PERCENTILES = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
# In a terminal these would act, and not show.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def sampled(data: Data) -> Dataset:
    """Of shards, which may be of any size, only the start."""
    if isinstance(data, Dataset):
        return data
    examples = list(itertools.islice(one_epoch(data), _EXAMPLES_OF_SHARDS))
    if len(examples) == _EXAMPLES_OF_SHARDS:
        say(f"The first {len(examples):,} examples of an epoch: {data.summary.describe()}")
        data.summary.warn(data.key)
    return Dataset.of(examples, data.summary)


def first_examples(dataset: Dataset, limit: int, masking: Masking | None) -> list[Sample]:
    """As the first epoch has them."""
    return [masking.of(example, 0) if masking else example for example in itertools.islice(dataset, limit)]


def as_json(dataset: Dataset, examples: list[Sample], kind: Kind, keys: ObjectiveKeys) -> dict[str, Any]:
    def of_answer(sequences: tuple[TokenSequence, ...]) -> dict[str, Any]:
        rows = [{name: ids.tolist() for name, ids in kind.as_row(each).items()} for each in sequences]
        return rows[0] if len(rows) == 1 else {"sequences": rows}

    def shown(example: Sample) -> dict[str, Any]:
        answers, number = list(map(of_answer, example.answers)), keys.described(example.number, example.classes)
        return (dict(zip(keys.answers, answers, strict=False)) or answers[0]) | number

    return dataset.summary.counts() | {"kept": dataset.summary.kept, "examples": list(map(shown, examples))}


def show(
    dataset: Dataset, examples: list[Sample], kind: Kind, keys: ObjectiveKeys, tokenizer: PreTrainedTokenizerBase | None
) -> None:
    console, lengths = Console(highlight=False, markup=False, emoji=False, soft_wrap=True), dataset.lengths()
    spread = ", ".join(
        f"{name} {np.percentile(lengths, share, method='higher'):,}" for name, share in _PERCENTILES.items()
    )
    trained = f"{dataset.entries['targets'].sum():,} {'may be hidden' if kind.hides_tokens else 'are trained'}"
    has_targets = not kind.scores and dataset.entries["targets"].any()
    use = f"of which {trained}" if has_targets else "in texts to score" if kind.scores else "in prompts to answer"
    console.print(f"Tokens: {lengths.sum():,}, {use}")
    console.print(f"Tokens an example: {spread}")
    for number, example in enumerate(examples, start=1):
        heading, values = [f"\nExample {number}"], keys.described(example.number, example.classes)
        heading += [f"{name} {_escaped(json.dumps(value, ensure_ascii=False))}" for name, value in values.items()]
        console.print(", ".join(heading + ["with the trained tokens in ⟦ ⟧"] * int(has_targets)) + ":", style="bold")
        for name, answer in itertools.zip_longest(keys.answers, example.answers):
            if name:
                console.print(f"{name}:", style="bold")
            for part, sequence in enumerate(answer, start=1):
                if len(answer) > 1:
                    console.print(f"Sequence {part} of {len(answer)}:", style="bold")
                console.print(_highlighted(sequence if has_targets else trained_on(sequence.input_ids, []), tokenizer))


def _escaped(text: str) -> str:
    return _CONTROL_CHARACTER.sub(lambda found: repr(found[0])[1:-1], text)


def _highlighted(example: TokenSequence, tokenizer: PreTrainedTokenizerBase | None) -> Text:
    text, ids, end, shown = Text(), example.input_ids.tolist(), 0, ""
    labels = example.labels if isinstance(example, MaskedSequence) else example.labels[1:]
    for is_trained, run in itertools.groupby([False] * (len(example) - len(labels)) + list(labels != IGNORED)):
        end += len(list(run))
        # From the start each time: decoded alone, a run can lose its leading space.
        so_far = (
            str(tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False))
            if tokenizer
            else " ".join(map(str, ids[:end]))
        )
        so_far = so_far.rstrip("\ufffd") if end < len(ids) else so_far
        piece = _escaped(so_far[len(shown) :])
        text.append(f"⟦{piece}⟧" if is_trained else piece, style="green" if is_trained else "dim")
        shown = so_far
    return text
