"""A rank that runs out of memory takes all ranks back to the step's start, and the result stays the same."""

import functools
import itertools

import composer
import pytest
import torch

from llmft.activations.checkpointing import is_recomputed
from llmft.memory.budget import Budget, Choices
from llmft.runtime import RunError
from tests.support import faults
from tests.support.jobs import (
    BATCH_SIZE,
    RecordingRecipe,
    assert_equals_plain_loop,
    job_config,
    token_rows,
    train,
    write_rows,
)
from tests.support.reference import load_plain, plain_loss

PLACES = [*faults.FORWARD, *faults.BACKWARD, *faults.BETWEEN, *faults.FSDP_BUFFERS]


class KeepsItsBudget(faults.FailingRecipe):
    """So that one run can fail at every depth."""

    def run(self):
        Choices.after_failure = lambda choices, budget, failed_tokens: budget
        super().run()


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, ["sharding_strategy=FULL_SHARD"]),
        (3, ["sharding_strategy=SHARD_GRAD_OP"]),
        (2, ["sharding_strategy=NO_SHARD"]),
        (2, ["activation_checkpointing=true", "offload=cpu"]),
        (1, ["sharding_strategy=FULL_SHARD"]),
        (1, []),
        pytest.param(
            4,
            ["sharding_strategy=HYBRID_SHARD"],
            marks=[pytest.mark.slow, pytest.mark.skipif(torch.__version__ < "2.8", reason="refused on this stack")],
        ),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_a_failure_at_any_depth_leaves_the_plain_loops_gradients(ranks, settings, saved_model, tmp_path):
    gathers = ranks > 1 and "sharding_strategy=NO_SHARD" not in settings
    places = [place for place in PLACES if (gathers or place != "gather") and (settings or place != "reduction")]
    rows = token_rows(BATCH_SIZE * len(places), longest=12)
    job = train(
        job_config(tmp_path, saved_model("llama"), rows),
        "device_train_microbatch_size=1" if ranks > 2 else "device_train_microbatch_size=2",
        "save_interval=never",
        *(f"fsdp_config.{setting}" for setting in settings),
        ranks=ranks,
        ranks_per_node=2 if ranks == 4 else None,
        recipe=functools.partial(KeepsItsBudget, places=places, fails=faults.once_a_step),
    )

    assert job.probe["failures"] == places
    assert_equals_plain_loop(job, saved_model("llama"), rows)
    # The recorder keeps each step's gradients, and nothing else may pile up.
    recorded = 4 * load_plain(saved_model("llama")).num_parameters()
    live = job.probe["live_bytes"]
    assert max(after - before for before, after in itertools.pairwise(live[1:])) < 1.05 * recorded


@pytest.mark.parametrize("strategy", ["SHARD_GRAD_OP", "NO_SHARD"])
@pytest.mark.sweep
def test_a_failure_in_any_microbatch_of_the_first_step_is_survived(strategy, saved_model, tmp_path):
    """Under these strategies the first, a middle, the last and an only microbatch differ in their collectives."""
    rows = token_rows(BATCH_SIZE + 1, longest=12)
    job = train(
        job_config(tmp_path, saved_model("llama"), rows),
        "device_train_microbatch_size=1",
        f"fsdp_config.sharding_strategy={strategy}",
        ranks=2,
        recipe=functools.partial(KeepsItsBudget, places=["last block backward"], fails=once_in_each_place),
    )

    assert len(job.probe["failures"]) == 4
    assert_equals_plain_loop(job, saved_model("llama"), rows)


def once_in_each_place(faults, step, batch):
    place, seen = (batch["is_first"], batch["is_last"]), vars(faults).setdefault("seen", [])
    seen.append(place)
    return seen.count(place) == 1


@pytest.mark.sweep(ci="last block")
@pytest.mark.parametrize("place", ["last block", "first block backward"])
def test_all_ranks_settle_on_a_budget_that_fits(place, saved_model, tmp_path):
    rows = token_rows(21)
    config = job_config(tmp_path, saved_model("opt"), rows)
    job = train(config, ranks=2, recipe=faults.failing([place], faults.above_two_examples))

    assert job.probe["failures"]
    assert job.output.count("Out of memory in step") == len(job.probe["failures"])
    assert_equals_plain_loop(job, saved_model("opt"), rows)


def until_it_recomputes(faults, step, batch):
    return len(faults.failures) < 2


@pytest.mark.sweep
def test_a_single_example_that_fails_gets_more_blocks_recomputed(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"device_train_microbatch_size": 1}
    job = train(config, ranks=2, recipe=faults.failing(["loss"], until_it_recomputes))

    assert "1 of 2 blocks recomputed" in job.output
    assert "2 of 2 blocks recomputed" in job.output
    assert_equals_plain_loop(job, saved_model("llama"))


@pytest.mark.sweep
def test_an_example_that_never_fits_ends_the_run_with_the_settings_that_help(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))

    with pytest.raises(RunError, match=r"step 1: a single example of \d+ tokens does not fit; .*offload.*max_seq_len"):
        train(config, ranks=2, recipe=faults.failing(["last block"], faults.always))


def in_an_evaluation(faults, step, batch):
    return not torch.is_grad_enabled() and len(faults.failures) < min(step, 2) and batch["num_examples"] > 1


@pytest.mark.ci
def test_an_evaluation_that_fails_starts_again_and_counts_each_example_once(saved_model, tmp_path):
    rows = token_rows(23, seed=1)
    config = job_config(tmp_path, saved_model("llama")) | {
        "eval_loader": {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", rows)}},
        "eval_interval": "1ba",
    }
    job = train(config, ranks=2, recipe=faults.failing(["last block"], in_an_evaluation))

    assert job.probe["failures"] == ["last block"] * 2
    assert_equals_plain_loop(job, saved_model("llama"))
    loss, targets = plain_loss(load_plain(job.folder / "hf"), rows)
    assert [record["eval_target_tokens"] for record in job.evaluations] == [targets] * 3
    assert job.evaluations[-1]["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)


class RecomputesAll(RecordingRecipe):
    """As if its trials had found that. The first microbatch to keep a block may run out of memory."""

    fails = False

    def build_callbacks(self):
        recipe, self.probe = self, []

        class Watch(composer.Callback):
            def fit_start(self, state, logger):
                recipe.microbatching.use(state, Budget(200, 2))

            def before_forward(self, state, logger):
                count = sum(map(is_recomputed, state.model.model.model.layers))
                recipe.probe.append((state.batch["input_ids"].numel(), count))
                if count < 2 and recipe.fails:
                    raise torch.OutOfMemoryError

        return [*super().build_callbacks(), Watch()]


class RunsOutWhenItKeeps(RecomputesAll):
    fails = True


def test_a_small_microbatch_keeps_its_blocks_unless_that_has_once_failed(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))
    job = train(config, recipe=RecomputesAll)
    failed = train(config, f"save_folder={tmp_path / 'failed'}", recipe=RunsOutWhenItKeeps)

    assert max(job.probe)[1] == 2 > min(job.probe)[1]
    assert sum(count < 2 for _, count in failed.probe) == 1
    assert_equals_plain_loop(job, saved_model("llama"))
    assert_equals_plain_loop(failed, saved_model("llama"))
