"""Which rows of shards and mixtures a step holds."""

import random
from collections import Counter

import numpy as np
import pytest

from llmft.batches.sample import Sample
from llmft.data.shards.order import SHARDS_A_WINDOW, ShardOrder, counts_an_epoch
from llmft.data.steps.mixture import MixedSteps, Mixture, Source
from llmft.data.store.dataset import Dataset


@pytest.mark.parametrize("seed", range(20))
def test_each_pass_has_every_row_once_and_few_shards_in_use(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 5, 40]) for _ in range(rng.randint(0, 40))] + [30]
    total, order = sum(sizes), ShardOrder(sizes, [seed])
    first, second = list(order.rows(0, total)), list(order.rows(total, 2 * total))

    assert sorted(first) == sorted(second) == list(range(total))
    assert first != second
    start = rng.randrange(total)
    assert list(ShardOrder(sizes, [seed]).rows(start, total + 1)) == [*first[start:], second[0]]
    shards = np.repeat(range(len(sizes)), sizes)[first].tolist()
    assert max(len(set(shards[:at]) & set(shards[at:])) for at in range(total)) <= SHARDS_A_WINDOW


def test_the_order_is_the_one_that_stored_runs_resume_in():
    assert list(ShardOrder([2] * 9, [17, 0]).rows(14, 22)) == [0, 1, 5, 15, 7, 1, 17, 5]


def mixture(sizes, counts):
    def rows(source, size):
        return Dataset.of([Sample.from_flat(*np.array([[source, row]] * 2)) for row in range(size)])

    return Mixture("train_loader", [Source("", rows(n, size), counts[n]) for n, size in enumerate(sizes)])


@pytest.mark.parametrize("seed", range(20))
def test_a_mixture_keeps_its_proportions_throughout_on_any_batch_and_world_size(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 60) for _ in range(rng.randint(2, 4))]
    proportions = [rng.uniform(0.1, 1) for _ in sizes]
    counts = counts_an_epoch(sizes, proportions)

    def rows(batch_size, world_size):
        steps = MixedSteps(mixture(sizes, counts), batch_size, shuffle_seed=seed)
        return [
            sorted(
                tuple(example.input_ids) for rank in range(world_size) for example in steps.share(n, rank, world_size)
            )
            for n in range(3 * steps.per_epoch)
        ]

    singly, batch_size, epoch = [row for [row] in rows(1, 1)], rng.randint(2, 9), sum(counts)
    epochs = [singly[start : start + epoch] for start in range(0, 3 * epoch, epoch)]
    assert rows(batch_size, 3) == [
        sorted(rows[start : start + batch_size]) for rows in epochs for start in range(0, epoch, batch_size)
    ]
    for end in range(1, len(singly)):
        taken = Counter(source for source, _ in singly[:end])
        assert all(abs(taken[n] - end * count / epoch) < len(sizes) for n, count in enumerate(counts))
    for source, size in enumerate(sizes):
        assert abs(counts[source] - sum(sizes) * proportions[source] / sum(proportions)) <= 1
        uses = [singly.count((source, row)) for row in range(size)]
        assert max(uses) - min(uses) <= 1
