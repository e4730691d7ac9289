"""From examples to steps and microbatches."""

import itertools
import random
import types

import numpy as np
import pytest
import transformers

from llmft.batches.balance import attention_parity, deal
from llmft.batches.grouping import extend_to, split_share
from llmft.batches.microbatch import Layout
from llmft.batches.sample import Sample, TokenSequence
from llmft.config.units import Duration
from llmft.data.steps.dealing import StepLoader, Steps
from llmft.data.store.dataset import Dataset
from llmft.kinds import CAUSAL


def numbered(lengths):
    """Examples whose tokens are all their own number."""
    return [Sample((TokenSequence(*np.full((2, length), number)),)) for number, length in enumerate(lengths)]


def as_rank(rank, count):
    return types.SimpleNamespace(data_rank=rank, data_ranks=count)


def numbers(examples):
    return sorted(int(example.input_ids[0]) for example in examples)


def random_lengths(rng, count):
    return [rng.randint(2, 60) for _ in range(count)]


@pytest.mark.parametrize("world_size", [2, 3, 11])
def test_a_step_holds_the_same_examples_on_any_world_size(world_size):
    dataset = Dataset.of(numbered(random_lengths(random.Random(0), 31)))

    def two_epochs(world_size):
        loaders = [
            StepLoader(Steps(dataset, 7, shuffle_seed=5), as_rank(rank, world_size)) for rank in range(world_size)
        ]
        return [numbers(itertools.chain(*shares)) for _ in range(2) for shares in zip(*loaders, strict=True)]

    steps = two_epochs(1)
    assert two_epochs(world_size) == steps
    assert [len(step) for step in steps] == [7, 7, 7, 7, 3] * 2
    assert sorted(np.concatenate(steps[:5])) == sorted(np.concatenate(steps[5:])) == list(range(31))
    assert steps[:5] != steps[5:]


def test_the_order_is_a_function_of_the_seed_and_the_step_alone():
    steps = Steps(Dataset.of(numbered([2] * 10)), 4, shuffle_seed=17)

    assert steps.indices(4).tolist() == np.random.RandomState([17, 1]).permutation(10)[4:8].tolist()
    assert steps.indices(0).tolist() == np.random.RandomState([17, 0]).permutation(10)[:4].tolist()


def test_shares_are_balanced_by_tokens_not_by_count():
    steps = Steps(Dataset.of(numbered([10, 10, 10, 10, 40])), 5)

    assert [numbers(StepLoader(steps, as_rank(rank, 2)).share(0)) for rank in range(2)] == [[4], [0, 1, 2, 3]]


def test_a_long_examples_attention_counts_too():
    steps = Steps(Dataset.of(numbered([10] * 8 + [40])), 9, parity=30)

    assert [numbers(StepLoader(steps, as_rank(rank, 2)).share(0)) for rank in range(2)] == [
        [7, 8],
        [0, 1, 2, 3, 4, 5, 6],
    ]


@pytest.mark.parametrize("ranks", [8, 64])
def test_the_slowest_rank_has_little_more_work_than_the_mean(ranks):
    """The benchmark's lengths at 8 examples a rank, with the operations of Llama 3.2 1B counted from its shape."""
    random = np.random.RandomState(0)
    parity = attention_parity(transformers.LlamaConfig(hidden_size=2048))
    slowest = mean = 0
    for _ in range(200):
        lengths = random.lognormal(np.log(450), 0.8, 8 * ranks).clip(8, 2048).astype(int)
        # Attention runs at half the speed of the products.
        work = lengths * (6 * 1_235_814_400 + 2 * 6 * 16 * 2048 * lengths)
        shares = [work[own].sum() for own in deal(lengths.tolist(), ranks, parity)]
        slowest, mean = slowest + max(shares), mean + work.sum() / ranks

    assert slowest / mean < 1.03


@pytest.mark.parametrize(
    ("duration", "drop_last", "expected"),
    [
        ("2ep", False, 6),
        ("2ep", True, 4),
        ("0.5ep", False, 2),
        ("7ba", False, 7),
        ("100tok", False, 3),
        ("101tok", False, 4),
    ],
)
def test_a_duration_is_a_number_of_steps(duration, drop_last, expected):
    assert Steps(Dataset.of(numbered([10] * 10)), 4, drop_last=drop_last).count(Duration.parse(duration)) == expected


@pytest.mark.parametrize("layout", Layout)
def test_microbatches_hold_every_example_once_within_both_caps(layout):
    rng = random.Random(0)
    for _ in range(200):
        examples = numbered(random_lengths(rng, rng.randint(0, 25)))
        max_tokens, max_examples = rng.randint(20, 300), rng.choice([None, 1, 2, 5])
        groups = split_share(examples, layout, max_tokens, max_examples)
        count = len(groups) + rng.randint(0, 4)
        extended = extend_to(groups, count)

        assert all(groups)
        assert len(extended) == count
        assert numbers(example for group in extended for example in group) == numbers(examples)
        for group in filter(None, extended):
            assert len(group) <= (1 if layout is Layout.SINGLE else max_examples or 25)
            assert len(group) == 1 or CAUSAL.collate(group, layout)["input_ids"].numel() <= max_tokens


def test_padded_microbatches_are_grouped_by_length():
    groups = split_share(numbered([5, 100, 6, 98, 4, 99]), Layout.PADDED, 300)

    assert [numbers(group) for group in groups] == [[1, 3, 5], [0, 2, 4]]


def test_a_packed_row_restarts_positions_and_trains_nothing_across_a_boundary():
    batch = CAUSAL.collate(numbered([3, 2]), Layout.PACKED, row_multiple=8)

    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 0, 0]]
    assert batch["boundaries"].tolist() == [0, 3, 5, 8]
    assert batch["target_positions"].tolist() == [0, 1, 3]
    assert (batch["num_tokens"], batch["num_targets"]) == (5, 3)


def test_padding_is_masked_by_place_not_by_token_id():
    batch = CAUSAL.collate(numbered([2, 3]), Layout.PADDED)

    assert batch["labels"].tolist() == [[0, 0, -100], [1, 1, 1]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
