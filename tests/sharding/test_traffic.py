"""The collectives of a step and their bytes, counted by torch's profiler on real ranks."""

import dataclasses
import math
from collections import Counter

import composer
import pytest
import torch

from llmft.dry_run.step_time import Traffic
from tests.support.jobs import RecordingRecipe, assert_equals_plain_loop, job_config, token_rows, train

# With the argument that is the whole tensor.
KINDS = {
    "c10d::_allgather_base_": ("gathered", 0),
    "c10d::_reduce_scatter_base_": ("scattered", 1),
    "gloo:all_reduce": ("replicated", 0),
}
BLOCKS, UNITS = 2, 3


class Count(composer.Callback):
    """Over the microbatches of step 2. The few values that the ranks agree on are left out."""

    def __init__(self):
        self.counts, self.bytes, self._profile = Counter(), Counter(), None

    def before_train_batch(self, state, logger):
        if state.timestamp.batch.value == 1:
            self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
            self._profile.start()

    def after_backward(self, state, logger):
        if self._profile is not None:
            self.counts["microbatches"] += 1
            if state.batch["is_last"]:
                self._profile.stop()
                self._add(event for event in self._profile.events() if event.name in KINDS)
                self._profile = None

    def _add(self, events):
        for event in events:
            kind, whole = KINDS[event.name]
            if (values := math.prod(event.input_shapes[whole])) > 8:
                self.counts[kind] += 1
                self.bytes[kind] += 4 * values
        # gloo runs a reduce-scatter as an all-reduce.
        for total in (self.counts, self.bytes):
            total["replicated"] -= total["scattered"]


class CountingRecipe(RecordingRecipe):
    def build_callbacks(self):
        self.count = Count()
        return [*super().build_callbacks(), self.count]

    def run(self):
        super().run()
        self.probe = self.count.counts, self.count.bytes, Traffic.of(self._footprint, self.count.counts["microbatches"])


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its gloo cannot average, so replicas take another way")
@pytest.mark.parametrize(
    ("strategy", "ranks", "microbatches", "expected"),
    [
        ("FULL_SHARD", 2, 4, {"gathered": 4 * (UNITS + BLOCKS), "scattered": 4 * UNITS}),
        ("SHARD_GRAD_OP", 2, 4, {"gathered": UNITS, "scattered": 4 * UNITS}),
        ("NO_SHARD", 2, 4, {"replicated": UNITS}),
        ("HYBRID_SHARD", 4, 2, {"gathered": 2 * (UNITS + BLOCKS), "scattered": 2 * UNITS, "replicated": UNITS}),
    ],
)
@pytest.mark.sweep
def test_a_step_exchanges_no_more_than_it_must(strategy, ranks, microbatches, expected, saved_model, tmp_path):
    # Of one length, so that each rank gets as many.
    rows = [row for row in token_rows(400, longest=12) if len(row["input_ids"]) == 12][:14]
    config = job_config(tmp_path, saved_model("llama"), rows) | {"device_train_microbatch_size": 1}

    job = train(
        config, f"fsdp_config.sharding_strategy={strategy}", ranks=ranks, ranks_per_node=2, recipe=CountingRecipe
    )

    counts, moved, modelled = job.probe
    assert counts.pop("microbatches") == microbatches
    assert +counts == expected
    # Shards are padded to equal sizes.
    assert dataclasses.asdict(modelled) == {kind: pytest.approx(moved[kind], rel=0.01) for kind, _ in KINDS.values()}
    assert_equals_plain_loop(job, saved_model("llama"), rows)


class NotesGathers(RecordingRecipe):
    """`probe` has, for each block's forward pass in the last microbatch, how many gathers had been started."""

    def build_trainer(self):
        trainer, self.probe = super().build_trainer(), {}
        journal = self.microbatching._recovery._journal
        for number, block in enumerate(trainer.state.model.model.model.layers):
            block.mlp.register_forward_hook(lambda *_, number=number: self.probe.update({number: len(journal.entries)}))
        return trainer


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP"])
def test_the_next_blocks_weights_are_on_their_way_while_a_block_computes(strategy, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))
    job = train(config, f"fsdp_config.sharding_strategy={strategy}", ranks=2, recipe=NotesGathers)

    assert job.probe == {0: UNITS, 1: UNITS}
    assert_equals_plain_loop(job, saved_model("llama"))
