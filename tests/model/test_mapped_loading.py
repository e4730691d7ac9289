"""Full training leaves a source's matrices in their files until each block is sent."""

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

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
