"""Offload changes where the state lives, and nothing else."""

import itertools
import os
import threading
import time
from pathlib import Path

import composer
import pytest
import torch

import llmft
from llmft.hardware.host_tensors import zeros_in_files
from llmft.optim import streamed
from llmft.runtime import ConfigError, RunError
from llmft.sharding.apply import reshard
from llmft.sharding.tensors import local_part
from tests.support.jobs import RecordingRecipe, assert_equals_plain_loop, job_config, token_rows, train
from tests.support.models import tiny_config
from tests.support.ranks import run_ranks
from tests.support.resuming import (
    ProbedRecipe,
    assert_bit_equal,
    assert_same_records,
    resumable_config,
    train_until,
)


def offloaded(kind, folder):
    return [f"fsdp_config.offload={kind}", *([f"fsdp_config.offload_path={folder}/offload"] if kind == "nvme" else [])]


@pytest.mark.sweep(ci="opt-3-nvme")
@pytest.mark.parametrize(
    ("family", "ranks", "kind", "setting"),
    [
        ("llama", 1, "cpu", "activation_cpu_offload=true"),
        ("opt", 3, "nvme", "sharding_strategy=SHARD_GRAD_OP"),
        ("mixtral", 2, "cpu", "sharding_strategy=NO_SHARD"),
        ("codegen", 2, "none", "activation_cpu_offload=true"),
    ],
)
def test_offload_equals_the_plain_loop(family, ranks, kind, setting, saved_model, tmp_path):
    settings = [*offloaded(kind, tmp_path), f"fsdp_config.{setting}", "device_train_microbatch_tokens=48"]
    job = train(job_config(tmp_path, saved_model(family)), *settings, ranks=ranks)

    assert_equals_plain_loop(job, saved_model(family))


class InSmallPieces(ProbedRecipe):
    def run(self):
        streamed.VALUES_A_PIECE = 200
        super().run()


@pytest.mark.parametrize(
    ("optimizer", "tolerance"),
    [
        ("adamw", 1e-5),
        ("adamw_8bit", 1e-3),
        pytest.param("decoupled_adamw", 1e-5, marks=pytest.mark.slow),
        pytest.param("torch.optim.NAdam", 1e-5, marks=pytest.mark.slow),
    ],
)
@pytest.mark.sweep
def test_checkpoints_move_between_offloaded_and_plain_runs(optimizer, tolerance, saved_model, tmp_path):
    config = resumable_config(tmp_path, saved_model("llama")) | {"optimizer": {"name": optimizer, "lr": 3e-3}}
    unbroken = train_until(None, config, f"save_folder={tmp_path / 'unbroken'}")
    legs = [
        train_until(2, config, *offloaded("nvme", tmp_path), ranks=2, recipe=InSmallPieces),
        train_until(4, config),
        train_until(6, config, *offloaded("cpu", tmp_path), ranks=3, recipe=InSmallPieces),
        train_until(None, config, *offloaded("nvme", tmp_path), recipe=InSmallPieces),
    ]

    assert_same_records(legs[-1].records, unbroken.records, tolerance)
    for before, after in itertools.pairwise(legs):
        assert_bit_equal(after.probe.first, before.probe.last)


@pytest.mark.parametrize("kind", streamed._ROW_BY_ROW, ids=lambda kind: kind.__name__)
def test_each_streamed_optimizer_takes_the_steps_that_it_takes_by_itself(kind, monkeypatch):
    monkeypatch.setattr(streamed, "VALUES_A_PIECE", 512)
    generator = torch.Generator().manual_seed(0)
    first = torch.randn(7, 256, generator=generator)
    weights = [torch.nn.Parameter(first.clone()) for _ in range(2)]
    optimizers = [kind([weight], lr=0.01) for weight in weights]
    streamed.step_on_device(optimizers[1], torch.device("cpu"), required=True)

    for gradient in torch.randn(3, 7, 256, generator=generator):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    assert not torch.equal(weights[0], first)
    torch.testing.assert_close(*weights)


class SometimesUnused(llmft.CausalLM):
    """Two weights of one size, of which a microbatch uses either, both or none."""

    def __init__(self, model, tokenizer):
        super().__init__(model, tokenizer)
        self.extras = torch.nn.ParameterList([torch.ones(4), torch.ones(4)])

    def forward(self, batch):
        outputs = super().forward(batch)
        for extra, divisor in zip(self.extras, (2, 3), strict=True):
            if "loss" in outputs and batch.get("num_tokens", 1) % divisor:
                outputs["loss"] = outputs["loss"] + extra.square().sum()
        return outputs


@pytest.mark.sweep
def test_weights_that_only_some_microbatches_use_get_their_gradients(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"), token_rows(28)) | {"device_train_microbatch_size": 1}
    config["model"]["name"] = f"{__name__}.SometimesUnused"
    plain = train_until(None, config, f"save_folder={tmp_path / 'plain'}")
    job = train_until(None, config, *offloaded("cpu", tmp_path))

    torch.testing.assert_close(job.probe.last, plain.probe.last)


@pytest.mark.sweep
def test_an_optimizer_that_needs_whole_matrices_runs_on_the_host_or_is_refused(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"optimizer": {"name": "torch.optim.Adagrad", "lr": 0.01}}
    plain = train(config, f"save_folder={tmp_path / 'plain'}")

    with pytest.raises(ConfigError, match=r"fsdp_config\.offload: .*Adagrad .* use offload=cpu"):
        train(config, *offloaded("nvme", tmp_path))
    job = train(config, *offloaded("cpu", tmp_path))
    assert "its steps run on the host" in job.output
    assert_same_records(job.records, plain.records)


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.split()[-1]


class WhereStateLives(RecordingRecipe):
    def build_callbacks(self):
        recipe = self

        class Look(composer.Callback):
            def fit_end(self, state, logger):
                reshard(state.model)
                moments = [value for entry in state.optimizers[0].state.values() for value in entry.values()]
                tensors = [local_part(tensor) for tensor in [*state.model.parameters(), *moments] if tensor.ndim]
                recipe.probe = [file_behind(tensor) for tensor in tensors]

        return [*super().build_callbacks(), Look()]


@pytest.mark.sweep
def test_nvme_keeps_weights_and_state_in_files_and_clears_those_of_a_killed_job(saved_model, tmp_path):
    config = resumable_config(tmp_path, saved_model("llama")) | {
        "max_duration": "1ba",
        "scheduler": {"name": "constant"},
    }
    # The ranks of a test end by SIGKILL.
    killed = train(config, *offloaded("nvme", tmp_path), recipe=WhereStateLives).probe
    assert all(Path(name).is_relative_to(tmp_path / "offload") and Path(name).exists() for name in killed)

    train(config, *offloaded("nvme", tmp_path), "max_duration=2ba")
    assert not any(Path(name).exists() for name in killed)


def _fill_the_disk(path):
    zeros_in_files(path)([2**20, 2**30], torch.float32)


def test_a_folder_that_cannot_take_the_files_is_one_clear_error(saved_model, tmp_path):
    (tmp_path / "offload").touch()

    with pytest.raises(ConfigError, match=r"fsdp_config\.offload_path: cannot write to"):
        train(job_config(tmp_path, saved_model("llama")), *offloaded("nvme", tmp_path), ranks=2)
    with pytest.raises(RunError, match=r"fsdp_config\.offload_path: cannot add 4,194,304\.0 GiB"):
        run_ranks(1, _fill_the_disk, str(tmp_path / "full"))


class WatchesHostMemory(llmft.Recipe):
    def run(self):
        def anonymous():
            _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
            return (resident - shared) * os.sysconf("SC_PAGE_SIZE")

        def watch():
            while True:
                self.probe = max(self.probe, anonymous() - before)
                time.sleep(0.002)

        before, self.probe = anonymous(), 0
        threading.Thread(target=watch, daemon=True).start()
        super().run()


@pytest.mark.slow
def test_nvme_takes_under_half_of_cpus_anonymous_memory(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 8}
    tiny_config("llama", **sizes).save_pretrained(tmp_path / "model")
    config = job_config(tmp_path, tmp_path / "model") | {"optimizer": {"name": "adamw"}, "max_duration": "2ba"}
    config["model"]["pretrained"] = False
    cpu, nvme = (
        train(
            config,
            *offloaded(kind, tmp_path),
            f"save_folder={tmp_path / kind}",
            "export=null",
            recipe=WatchesHostMemory,
        )
        for kind in ("cpu", "nvme")
    )

    assert_same_records(nvme.records, cpu.records)
    assert nvme.probe < cpu.probe / 2


class ScaledByNorms(torch.optim.Optimizer):
    """As LAMB does, it needs each whole weight's norm."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        loss, [group] = closure(), self.param_groups
        with torch.no_grad():
            for weight in group["params"]:
                norm = weight.norm()
                weight.sub_(
                    weight.grad * float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm) * group["lr"]
                )
        return loss


@pytest.mark.sweep
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "NO_SHARD"])
def test_an_optimizer_on_the_host_may_take_norms_over_the_shards(strategy, gpu, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"precision": "fp32"}
    config["optimizer"] = {"name": f"{__name__}.ScaledByNorms", "lr": 0.01}
    plain = train(config, f"save_folder={tmp_path / 'plain'}", gpu=gpu)
    job = train(config, "fsdp_config.offload=cpu", f"fsdp_config.sharding_strategy={strategy}", ranks=2, gpu=gpu)

    assert_same_records(job.records, plain.records)
