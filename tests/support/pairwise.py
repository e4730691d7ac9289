"""Few cases in which every two features' values meet."""

import itertools
import random

import pytest


def pairs_of(case):
    return set(itertools.combinations(case, 2))


def pairwise_cases(features, seed=0):
    """Greedily, the case that holds the most pairs that no case has yet."""
    candidates = list(itertools.product(*features.values()))
    random.Random(seed).shuffle(candidates)
    pairs = {case: pairs_of(case) for case in candidates}
    missing = set().union(*pairs.values())
    while missing:
        best = max(candidates, key=lambda case: len(pairs[case] & missing))
        missing -= pairs[best]
        yield pytest.param(dict(zip(features, best, strict=True)), id="-".join(best))
