"""Full training leaves a source's matrices in their files until each block is sent."""

import gc
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import llmft
from llmft.hardware.host_memory import give_freed_memory_back
from llmft.model.loading.deferred import Deferred
from llmft.model.lora.adapter import adapter_of
from llmft.sharding.tensors import local_part
from tests.model.lora.test_lora import Observed
from tests.support.jobs import job_config, train
from tests.support.models import needs_current, tiny_model
from tests.support.reference import load_plain
from tests.support.resuming import assert_bit_equal

pytestmark = needs_current


def _own_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Measured(Observed):
    """`probe` also has what the loaded model takes of rank 0's memory."""

    def build_fsdp_plan(self, model):
        self.probe["bytes"] = _own_bytes() - self.before
        return super().build_fsdp_plan(model)

    def build_loggers(self):
        self.before = _own_bytes()
        return super().build_loggers()


class _Sharded(Exception):
    pass


def peak_of_loading(config, rehearsal):
    """In a rank: the most memory that it takes until the model is sharded, its shards' bytes, and the model's values.

    The `rehearsal`, of a small model, imports what loading needs.
    """
    samples = []

    def watch():
        while True:
            samples.append(_own_bytes())
            time.sleep(0.002)

    class Watched(llmft.Recipe):
        def build_loggers(self):
            gc.collect()
            give_freed_memory_back()
            samples[:] = [_own_bytes()]
            return super().build_loggers()

        def build_fast_paths(self, model, plan):
            plain = adapter.merged_structure if (adapter := adapter_of(model)) else model.model
            shards = sum(local_part(weight).nbytes for weight in model.parameters())
            raise _Sharded(max(samples) - samples[0], shards, plain.num_parameters())

    threading.Thread(target=watch, daemon=True).start()
    for each in (rehearsal, config):
        with pytest.raises(_Sharded) as stop:
            Watched(llmft.load_config(each)).run()
    return stop.value.args


@pytest.mark.sweep(ci="llama")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text", "gemma2"])
def test_it_starts_from_the_files_own_values_in_fp32(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "model")
    file = tmp_path / "model/model.safetensors"
    # As in real files, where some vectors are kept in fp32.
    tensors = {name: each.bfloat16() if each.ndim > 1 else each.clone() for name, each in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})

    job = train(job_config(tmp_path, tmp_path / "model"), ranks=2, recipe=Observed)

    assert {weight.dtype for weight in job.probe["first"].values()} == {torch.float32}
    assert_bit_equal(job.probe["first"], dict(load_plain(tmp_path / "model").named_parameters()))


@pytest.mark.sweep
def test_the_loaded_model_takes_next_to_no_memory(tmp_path):
    model = tiny_model("llama", hidden_size=512, intermediate_size=4096, num_hidden_layers=8).bfloat16()
    model.save_pretrained(tmp_path / "model")

    job = train(job_config(tmp_path, tmp_path / "model"), "max_duration=1ba", "save_interval=never", recipe=Measured)

    assert job.probe["bytes"] < 0.1 * 4 * model.num_parameters()


def test_a_deferred_weight_is_read_once_when_it_is_needed_and_keeps_what_is_written_to_it():
    reads = []
    weight = torch.nn.Parameter(Deferred.of((2, 3), torch.float32, lambda: reads.append(1) or torch.ones(2, 3)))

    weight.data = weight.data.to(torch.bfloat16)
    assert (weight.to("meta").shape, weight.dtype, reads) == ((2, 3), torch.bfloat16, [])
    weight.data[0] = 5

    assert torch.cat([weight, weight]).sum().item() == 36
    assert reads == [1]


@pytest.mark.sweep
def test_misshapen_experts_in_a_later_block_are_refused_at_the_start(tmp_path):
    tiny_model("mixtral").bfloat16().save_pretrained(tmp_path / "model")
    tensors = load_file(file := tmp_path / "model/model.safetensors")
    short = {name: each[1:] for name, each in tensors.items() if ".layers.1." in name and ".w2." in name}
    save_file({name: each.clone() for name, each in (tensors | short).items()}, file, {"format": "pt"})

    with pytest.raises(llmft.ConfigError, match=r"other shapes than its config for model.layers.1.mlp.experts.down"):
        train(job_config(tmp_path, tmp_path / "model"), ranks=2)
