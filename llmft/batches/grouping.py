"""Steps to microbatches: splits a rank's share under a token budget, with no state."""

import math
from collections.abc import Callable, Sequence

from llmft.batches.balance import balance
from llmft.batches.microbatch import Layout
from llmft.batches.sample import Sample

# Padding a short example to a long one's length costs more than the extra microbatch that avoids it.
_PADDING_ALLOWED = 0.25

Size = Callable[[Sample], int]
"""The tokens that an example takes of a packed row."""


def split_share(
    examples: Sequence[Sample], layout: Layout, max_tokens: int, max_examples: int | None = None, size: Size = len
) -> list[list[Sample]]:
    """Groups within both caps. An example that alone exceeds `max_tokens` gets a group to itself."""
    if layout is Layout.PACKED:
        oversized = [[example] for example in examples if size(example) > max_tokens]
        fitting = [example for example in examples if size(example) <= max_tokens]
        return oversized + _pack(fitting, list(map(size, fitting)), max_tokens, max_examples)
    return _group_by_length(examples, max_tokens, 1 if layout is Layout.SINGLE else max_examples)


def taken_apart(example: Sample, layout: Layout, max_tokens: int, size: Size = len) -> list[Sample]:
    """For a loss that only adds up over tokens. The example stays whole in a packed row that can hold it."""
    if len(example.sequences) == 1 or (layout is Layout.PACKED and size(example) <= max_tokens):
        return [example]
    sequences, half = example.sequences, len(example.sequences) // 2
    halves = (Sample(part, number=example.number) for part in (sequences[:half], sequences[half:]))
    return [part for each in halves for part in taken_apart(each, layout, max_tokens, size)]


def extend_to(groups: list[list[Sample]], count: int) -> list[list[Sample]]:
    """Exactly `count` groups: the largest are halved, and empty ones are added when no more can be."""
    groups = list(groups)
    while len(groups) < count:
        divisible = [group for group in groups if len(group) > 1]
        if not divisible:
            return groups + [[] for _ in range(count - len(groups))]
        largest = max(divisible, key=lambda group: sum(map(len, group)))
        groups.remove(largest)
        groups += [largest[::2], largest[1::2]]
    return groups


def _pack(examples: list[Sample], lengths: list[int], max_tokens: int, max_examples: int | None) -> list[list[Sample]]:
    count = max(math.ceil(sum(lengths) / max_tokens), math.ceil(len(lengths) / (max_examples or math.inf)))
    while True:
        groups = balance(lengths, count, max_examples)
        if all(sum(lengths[position] for position in group) <= max_tokens for group in groups):
            return [[examples[position] for position in group] for group in groups]
        count += 1


def _group_by_length(examples: Sequence[Sample], max_tokens: int, max_examples: int | None) -> list[list[Sample]]:
    groups: list[list[Sample]] = []
    rows = tokens = 0
    for example in sorted(examples, key=lambda example: example.longest, reverse=True):
        group = groups[-1] if groups else []
        rows, tokens = rows + len(example.sequences), tokens + len(example)
        padded = rows * group[0].longest if group else math.inf
        if padded <= max_tokens and padded - tokens <= _PADDING_ALLOWED * max_tokens and len(group) != max_examples:
            group.append(example)
        else:
            groups.append([example])
            rows, tokens = len(example.sequences), len(example)
    return groups
