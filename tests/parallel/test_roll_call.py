"""At start-up the nodes name one that is absent or differs."""

import importlib.metadata
import os

import pytest

from llmft import load_config
from llmft.parallel import ranks
from llmft.parallel.nodes import roll_call
from llmft.runtime import ConfigError, RunError
from tests.support.ranks import run_ranks

CONFIG = {
    "model": {"pretrained_model_name_or_path": "a/b"},
    "train_loader": {"dataset": {"path": "rows.jsonl"}},
    "save_folder": "run",
}


def _call(config, overrides, versions, absent, variables):
    """The arguments but the first are the last node's."""
    node = int(os.environ["NODE_RANK"])
    if node == absent:
        return None
    if node == 1:
        real = importlib.metadata.version
        importlib.metadata.version = lambda name: versions.get(name) or real(name)
        os.environ.update(variables)
    try:
        roll_call(load_config(config, overrides if node == 1 else []))
    except (ConfigError, RunError) as error:
        return f"{type(error).__name__}: {error}"
    ranks.start_rank(60)
    return ranks.gather(node)


def outcomes(*overrides, config=CONFIG, versions=None, absent=None, variables=None, per_node=1, names="alpha,beta"):
    arguments = (config, overrides, versions or {}, absent, variables or {})
    shared = {"LLMFT_NODES": names, "CUDA_VISIBLE_DEVICES": ""}
    return run_ranks(2 * per_node, _call, *arguments, ranks_per_node=per_node, variables=shared)


def test_nodes_that_keep_their_data_in_other_places_go_on_to_form_a_group():
    assert outcomes("train_loader.dataset.path=elsewhere.jsonl", "train_loader.num_workers=3") == [[0, 1]] * 2


def test_so_do_those_with_lists_of_sets_and_tasks_unless_a_setting_differs():
    sets = [{"label": label, "dataset": {"path": f"{label}.jsonl"}} for label in "ab"]
    config = CONFIG | {"eval_loader": sets, "eval_tasks": [sets[0] | {"label": "c", "scorers": ["final_number"]}]}
    moved = "eval_loader.1.dataset.path=other.jsonl", "eval_tasks.0.dataset.path=other.jsonl"

    assert outcomes(*moved, config=config) == [[0, 1]] * 2
    assert "in eval_tasks[c].scorers" in outcomes(*moved, "eval_tasks.0.scorers=[contains]", config=config)[0]


def test_every_rank_names_the_node_and_the_settings_that_differ():
    message = (
        "ConfigError: node 1 (beta) differs from node 0 (alpha) in optimizer.lr (0.5, not 2e-05) and "
        "callbacks.mine ({}, not unset); give all nodes the same file and overrides."
    )

    assert outcomes("optimizer.lr=0.5", "callbacks={mine: null}", per_node=2) == [message] * 4


def test_a_librarys_version_is_named():
    expected = f"(alpha) in transformers (1.0, not {importlib.metadata.version('transformers')});"

    assert [expected in outcome for outcome in outcomes(versions={"transformers": "1.0"})] == [True, True]


def test_a_secret_is_not_shown():
    [outcome, _] = outcomes("tokenizer.kwargs.token=hf_0123456789")

    assert "tokenizer.kwargs.token (<redacted>, not unset)" in outcome


def test_hybrid_sharding_is_refused_on_uneven_nodes():
    config = CONFIG | {"fsdp_config": {"sharding_strategy": "HYBRID_SHARD"}}

    [outcome, *_] = outcomes(config=config, per_node=2, variables={"LOCAL_WORLD_SIZE": "1"})

    assert "node 1 (beta) has 1 and node 0 (alpha) has 2" in outcome


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("absent", "names", "message"),
    [
        (1, "alpha,beta", "RunError: node 1 (beta), with rank 1, did not arrive within 1 s"),
        (1, "", "RunError: node 1, with rank 1, did not arrive within 1 s"),
        (0, "alpha,beta", "RunError: node 0 (alpha) has not answered at 127.0.0.1"),
    ],
)
def test_a_node_that_never_arrives_is_named(absent, names, message):
    assert outcomes(config=CONFIG | {"dist_timeout": 1}, absent=absent, names=names)[1 - absent].startswith(message)
