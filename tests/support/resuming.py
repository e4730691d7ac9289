"""Stops a job as a scheduler would, and looks at its state."""

import functools
import signal

import composer
import pytest
import torch

import llmft
from llmft.parallel import ranks
from llmft.sharding.apply import reshard
from tests.support.jobs import RecordingRecipe, job_config, token_rows, train, whole, write_rows


def resumable_config(folder, model_folder):
    """Three steps an epoch, with warm-up."""
    config = job_config(folder, model_folder)
    config["train_loader"]["dataset"]["shuffle"] = True
    return config | {
        "max_duration": "8ba",
        "optimizer": {"name": "adamw", "lr": 3e-3, "weight_decay": 0.1},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "4ba"},
        "eval_loader": {"dataset": {"path": write_rows(folder / "eval.jsonl", token_rows(9, seed=1))}},
        "eval_first": True,
    }


class Probe(composer.Callback):
    """Notes each step's examples, and the whole state before the first step and after the last."""

    def __init__(self, stop_after):
        self.stop_after = stop_after
        self.examples = {}
        self.first = self.last = None

    def fit_start(self, state, logger):
        self.first = whole_state(state)

    def batch_start(self, state, logger):
        shares = ranks.gather([example.input_ids.tolist() for example in state.batch])
        self.examples[state.timestamp.batch.value + 1] = sorted(ids for share in shares for ids in share)

    def batch_end(self, state, logger):
        step = state.timestamp.batch.value
        if step in (self.stop_after, state.max_duration.value):
            self.last = whole_state(state)
        if step == self.stop_after and ranks.rank() == ranks.world_size() - 1:
            signal.raise_signal(signal.SIGUSR1)


def whole_state(state):
    reshard(state.model)
    tensors = {}
    for name, weight in state.model.named_parameters():
        if not weight.requires_grad:
            continue
        tensors[name] = whole(weight)
        moments = state.optimizers[0].state.get(weight, {})
        tensors |= {f"{name}:{key}": whole(moments[key]) for key in sorted(moments) if torch.is_tensor(moments[key])}
    return tensors


class ProbedRecipe(llmft.Recipe):
    def __init__(self, config, stop_after=None):
        super().__init__(config)
        self.probe = Probe(stop_after)

    def build_callbacks(self):
        return [*super().build_callbacks(), self.probe]


class ProbedRecordingRecipe(ProbedRecipe, RecordingRecipe):
    pass


def train_until(step, config, *overrides, recipe=ProbedRecipe, **placement):
    """With `step` None, to the end."""
    job = train(config, *overrides, recipe=functools.partial(recipe, stop_after=step), **placement)
    assert job.was_stopped == (step is not None)
    return job


def assert_bit_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_records(actual, expected, tolerance=1e-5, near_zero=1e-12):
    """Lines of `metrics.jsonl`, but for what the hardware decides."""

    def results(records):
        hardware = {"tokens_per_second", "peak_memory_bytes", "world_size"}
        return [{key: record[key] for key in record.keys() - hardware - {"eval_set"}} for record in records]

    assert [record.get("eval_set") for record in actual] == [record.get("eval_set") for record in expected]
    assert results(actual) == [pytest.approx(record, rel=tolerance, abs=near_zero) for record in results(expected)]
