"""A run that stops and goes on is the unbroken run, on any world size."""

import datetime
import signal
import threading
from collections import Counter

import composer
import numpy as np
import pytest
import torch

from llmft.checkpoint import save, write_shards
from tests.support.jobs import batches_of, token_rows, train, whole
from tests.support.models import tiny_model
from tests.support.reference import load_plain, plain_steps, relative_distance
from tests.support.resuming import ProbedRecipe, assert_bit_equal, assert_same_records, resumable_config, train_until


@pytest.fixture
def config(saved_model, tmp_path):
    return resumable_config(tmp_path, saved_model("llama"))


@pytest.fixture
def unbroken(config, tmp_path):
    return lambda *overrides, **placement: train_until(
        None, config, *overrides, f"save_folder={tmp_path / 'unbroken'}", **placement
    )


@pytest.mark.sweep(ci="within epochs-adamw-")
@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw", 1e-5), ("adamw_8bit", 1e-3)])
@pytest.mark.parametrize("stops", [(2, 5), (3, 6)], ids=["within epochs", "at their edges"])
def test_two_then_one_then_three_ranks_equal_the_unbroken_run(optimizer, tolerance, stops, config, unbroken):
    config["optimizer"]["name"] = optimizer
    expected = unbroken()

    legs = [train_until(stop, config, ranks=ranks) for stop, ranks in zip([*stops, None], (2, 1, 3), strict=True)]

    assert [item for leg in legs for item in leg.probe.examples.items()] == list(expected.probe.examples.items())
    assert_same_records(legs[2].records, expected.records, tolerance)
    assert [step["lr"] for step in legs[2].steps] == [step["lr"] for step in expected.steps]
    assert [step["world_size"] for step in legs[2].steps] == [2] * stops[0] + [1] * 3 + [3] * (5 - stops[0])
    assert_bit_equal(legs[1].probe.first, legs[0].probe.last)
    assert_bit_equal(legs[2].probe.first, legs[1].probe.last)
    assert_bit_equal(
        load_plain(legs[2].folder / "hf").lm_head.weight, legs[2].probe.last["model.model.embed_tokens.weight"]
    )


@pytest.mark.sweep
def test_8_bit_state_from_one_rank_loads_bit_for_bit_on_two(config):
    config["optimizer"]["name"] = "adamw_8bit"
    first, second = train_until(2, config), train_until(3, config, ranks=2)

    assert first.probe.last["model.model.embed_tokens.weight:root_codes"].dtype == torch.uint8
    assert_bit_equal(second.probe.first, first.probe.last)


def test_a_resumed_run_equals_the_plain_loop(config, saved_model):
    settings = [
        "train_loader.dataset.shuffle=false",
        "scheduler={name: constant, t_warmup: null}",
        "max_duration=1ep",
        "optimizer.eps=1e-4",
    ]
    train_until(1, config, *settings, ranks=3)
    job = train_until(None, config, *settings, ranks=2)
    plain = load_plain(saved_model("llama"))
    plain_steps(
        plain, batches_of(token_rows()), torch.optim.AdamW(plain.parameters(), 3e-3, eps=1e-4, weight_decay=0.1)
    )

    assert relative_distance(load_plain(job.folder / "hf").state_dict(), plain.state_dict()) < 1e-5


@pytest.mark.sweep
def test_the_sharding_strategy_and_the_microbatch_size_may_change(config, unbroken):
    hybrid = "HYBRID_SHARD" if torch.__version__ >= "2.8" else "FULL_SHARD"
    first = train_until(2, config, f"fsdp_config.sharding_strategy={hybrid}", ranks=4, ranks_per_node=2)
    second = train_until(4, config, "fsdp_config.sharding_strategy=NO_SHARD", "device_train_microbatch_size=1", ranks=2)
    third = train_until(
        None, config, "fsdp_config={sharding_strategy: SHARD_GRAD_OP, activation_checkpointing: true}", ranks=2
    )

    assert_bit_equal(second.probe.first, first.probe.last)
    assert_bit_equal(third.probe.first, second.probe.last)
    assert_same_records(third.records, unbroken().records)


@pytest.mark.sweep
def test_a_weight_with_fewer_rows_than_ranks_resumes(config, tmp_path):
    tiny_model("mixtral", num_local_experts=2).save_pretrained(tmp_path / "model")
    settings = [f"model.pretrained_model_name_or_path={tmp_path / 'model'}", "optimizer.name=adamw_8bit"]
    first, second = train_until(2, config, *settings, ranks=3), train_until(3, config, *settings)

    assert_bit_equal(second.probe.first, first.probe.last)
    assert_bit_equal(train_until(4, config, *settings, ranks=3).probe.first, second.probe.last)


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_with_dropout_the_same_world_size_ends_bit_for_bit(optimizer, config, unbroken, tmp_path):
    tiny_model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1).save_pretrained(tmp_path / "model")
    config["model"]["pretrained_model_name_or_path"] = str(tmp_path / "model")
    config["optimizer"]["name"] = optimizer
    train_until(4, config, ranks=2)

    assert_bit_equal(train_until(None, config, ranks=2).probe.last, unbroken(ranks=2).probe.last)


class HoldsTheSave(ProbedRecipe):
    """Lets no file of step 2's checkpoint be written until training is two steps further."""

    def build_callbacks(self):
        moved_on, write_file = threading.Event(), write_shards.write_file

        def write_late(*arguments):
            assert moved_on.wait(60), "training waits for the save"
            return write_file(*arguments)

        class Release(composer.Callback):
            def batch_end(self, state, logger):
                if state.timestamp.batch == 4:
                    moved_on.set()

        write_shards.write_file = write_late
        return [*super().build_callbacks(), Release()]


@pytest.mark.sweep
def test_a_background_save_holds_the_state_of_its_own_step(config, tmp_path):
    train_until(None, config, "save_interval=2ba", "save_num_checkpoints_to_keep=-1", ranks=2, recipe=HoldsTheSave)
    expected = train_until(2, config, f"save_folder={tmp_path / 'other'}", ranks=2).probe.last

    job = train_until(None, config, f"save_folder={tmp_path / 'new'}", f"load_path={tmp_path / 'run/checkpoints/ba2'}")

    assert_bit_equal(job.probe.first, expected)
    assert [step["step"] for step in job.steps] == list(range(1, 9))


class ShortOfMemory(ProbedRecipe):
    def build_callbacks(self):
        save.host_memory_a_rank = lambda: 1000
        save.Staging.allocate = None
        checkpoints = self.folder.checkpoints

        class ExpectCommitted(composer.Callback):
            def batch_start(self, state, logger):
                assert state.timestamp.batch < 2 or checkpoints.names() >= {"ba2"}

        return [*super().build_callbacks(), ExpectCommitted()]


@pytest.mark.sweep
def test_a_save_blocks_where_a_copy_would_not_fit(config):
    job = train_until(None, config, "save_interval=2ba", "max_duration=4ba", ranks=2, recipe=ShortOfMemory)

    assert job.checkpoints == ["ba2", "ba4"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("interval", "keep", "steps"),
    [
        ("3ba", 2, [6, 8]),
        ("1ep", -1, [3, 6, 8]),
        ("2ba", 1, [8]),
        ("0.001s", 3, [6, 7, 8]),
        ("15min", 2, [8]),
        ("never", 2, []),
    ],
)
def test_which_checkpoints_are_saved_and_kept(interval, keep, steps, config):
    job = train(config, f"save_interval={interval}", f"save_num_checkpoints_to_keep={keep}")

    assert job.checkpoints == [f"ba{step}" for step in steps]


class Remembers(composer.Callback):
    """State of many kinds, and a running sum of a sharded weight."""

    def __init__(self):
        self.values = {"events": Counter(), "steps": (), 7: {np.float32(0.5)}, "time": datetime.timedelta(seconds=1.5)}
        self.total = None

    def init(self, state, logger):
        self.total = torch.zeros_like(state.model.model.lm_head.weight)

    def run_event(self, event, state, logger):
        super().run_event(event, state, logger)
        if event.value in ("batch_end", "epoch_start", "epoch_end", "eval_end"):
            self.values["events"][event.value] += 1

    def after_train_batch(self, state, logger):
        self.total += state.model.model.lm_head.weight.detach()
        self.values["steps"] += (state.timestamp.batch,)

    def state_dict(self):
        return {"values": self.values, "total": self.total}

    def load_state_dict(self, state):
        self.values, self.total = state["values"], state["total"]


class WithMemories(ProbedRecipe):
    def build_callbacks(self):
        self.memories = [Remembers(), Remembers()]
        self.memories[1].values["events"]["second"] = 1
        return [*super().build_callbacks(), *self.memories]

    def run(self):
        super().run()
        self.probe = [(memory.values, whole(memory.total)) for memory in self.memories]


@pytest.mark.sweep
def test_callbacks_get_their_state_back_and_see_each_event_once(config, unbroken):
    train_until(2, config, recipe=WithMemories)
    train_until(3, config, recipe=WithMemories, ranks=2)
    resumed = train_until(None, config, recipe=WithMemories, ranks=3).probe

    for (values, total), (expected_values, expected_total) in zip(
        resumed, unbroken(recipe=WithMemories).probe, strict=True
    ):
        assert values == expected_values
        torch.testing.assert_close(total, expected_total, rtol=0, atol=1e-4)


class StopsInEvaluation(ProbedRecipe):
    def build_callbacks(self):
        step, self.probe.stop_after = self.probe.stop_after, None

        class Signal(composer.Callback):
            def eval_batch_end(self, state, logger):
                if state.timestamp.batch == step:
                    signal.raise_signal(signal.SIGTERM)

        return [*super().build_callbacks(), Signal()]


@pytest.mark.sweep
@pytest.mark.parametrize("step", [0, 3, 4, 8])
def test_an_evaluation_that_a_signal_cuts_short_is_made_up_for(step, config, unbroken):
    config["eval_interval"] = "3ba" if step == 3 else "4ba"
    stopped = train_until(step, config, recipe=StopsInEvaluation)
    assert step not in [record["step"] for record in stopped.evaluations]

    job = train_until(None, config, ranks=2)

    assert_same_records(job.records, unbroken().records)
    assert (job.folder / "hf/model.safetensors").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_that_a_model_rescales_for_evaluation_are_never_saved(ranks, config, unbroken, tmp_path):
    tiny_model("rwkv").save_pretrained(tmp_path / "model")
    config |= {"max_duration": "5ba", "eval_interval": "1ba", "save_interval": "3ba"}
    config["model"]["pretrained_model_name_or_path"] = str(tmp_path / "model")

    assert train_until(1, config, recipe=StopsInEvaluation, ranks=ranks).checkpoints == ["ba2"]
    train_until(3, config, recipe=StopsInEvaluation)

    assert_same_records(train_until(None, config).records, unbroken().records)


class SumsOverShards(torch.optim.SGD):
    """Keeps state that is partial on each rank."""

    def step(self, closure):
        super().step(closure)
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["size"] = weight.grad.square().sum()


@pytest.mark.slow
def test_optimizer_state_that_is_spread_over_ranks_is_saved_whole(config):
    config["optimizer"] = {"name": f"{__name__}.SumsOverShards", "lr": 0.1}
    # Ranks that start anew order a set of names each in its own way. Forked ones do not.
    first = train_until(1, config, ranks=2, gpu=True, variables={"CUDA_VISIBLE_DEVICES": ""})

    assert_bit_equal(train_until(2, config).probe.first, first.probe.last)
