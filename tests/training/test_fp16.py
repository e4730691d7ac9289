"""`amp_fp16` and its loss scale."""

import json

import pytest
import torch

from llmft.runtime import ConfigError
from tests.support.jobs import LR, RecordingRecipe, batches_of, job_config, token_rows, train
from tests.support.models import tiny_model
from tests.support.reference import load_plain, plain_steps, relative_distance
from tests.support.resuming import assert_bit_equal, train_until

FP16 = "precision=amp_fp16"


def saved_scale(job):
    return json.loads((job.folder / "checkpoints" / job.checkpoints[-1] / "state.json").read_text())["objects"][
        "LossScaling"
    ]


class FromAHugeScale(RecordingRecipe):
    def build_trainer(self):
        trainer = super().build_trainer()
        trainer.state.algorithms[-2].scale = 2.0**24
        return trainer


@pytest.mark.sweep(ci="1-none")
@pytest.mark.parametrize(("ranks", "offload"), [(1, "none"), (2, "cpu")])
def test_a_step_that_overflows_is_run_again_and_none_is_skipped(ranks, offload, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"))
    job = train(config, FP16, f"fsdp_config.offload={offload}", ranks=ranks, recipe=FromAHugeScale)

    model = load_plain(saved_model("llama"))
    expected = plain_steps(model, batches_of(token_rows()), torch.optim.SGD(model.parameters(), LR))
    assert 1 < saved_scale(job)["scale"] < 2**24
    for record, gradients, plain in zip(job.steps, job.gradients, expected, strict=True):
        assert record["loss"] == pytest.approx(plain["loss"], rel=1e-3)
        assert relative_distance(gradients, plain["gradients"]) < 1e-2


def test_gradients_below_fp16s_range_survive(tmp_path):
    model = tiny_model("llama", tie_word_embeddings=False)
    with torch.no_grad():
        model.model.norm.weight.mul_(1e-2)
        model.lm_head.weight.mul_(1e-2)
    model.save_pretrained(tmp_path / "model")
    job = train(job_config(tmp_path, tmp_path / "model"), FP16, "max_duration=1ba")

    [plain] = plain_steps(model, batches_of(token_rows())[:1], torch.optim.SGD(model.parameters(), LR))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert relative_distance({name: job.gradients[0][name]}, {name: plain["gradients"][name]}) < 1e-2


@pytest.mark.sweep
def test_the_scale_resumes_with_the_run(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"max_duration": "4ba"}
    unbroken = train_until(None, config, FP16, f"save_folder={tmp_path / 'unbroken'}")
    train_until(3, config, FP16)
    resumed = train_until(None, config, FP16)

    assert saved_scale(resumed) == saved_scale(unbroken)
    assert_bit_equal(resumed.probe.last, unbroken.probe.last)


def test_a_model_beyond_fp16s_range_stops_with_the_way_out(tmp_path):
    model = tiny_model("llama")
    model.model.layers[0].mlp.down_proj.weight.data.mul_(1e6)
    model.save_pretrained(tmp_path / "model")

    with pytest.raises(ConfigError, match=r"not finite in torch\.float16; use precision=fp32"):
        train(job_config(tmp_path, tmp_path / "model"), FP16)
