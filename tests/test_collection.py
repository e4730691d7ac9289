"""Workers that run tests side by side each collect them, and all stop if their lists differ."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT


def collected_ids(hash_seed):
    output = subprocess.check_output(
        [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "--disable-warnings", "-p", "no:cacheprovider"],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
        text=True,
    )
    return [line for line in output.splitlines() if "::" in line]


@pytest.mark.slow
def test_the_tests_and_their_order_depend_on_neither_the_clock_nor_the_process(request):
    first, second = collected_ids(hash_seed=1), collected_ids(hash_seed=2)

    assert request.node.nodeid in first
    assert first == second
