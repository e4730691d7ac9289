"""The objectives in bf16 on a GPU, compiled and with flash attention, against a CPU's run in fp32."""

import math

import pytest

from tests.model.lora.test_first_adapter import plain_adapter
from tests.objectives.test_equalities import config_for, save_another
from tests.objectives.test_scoring import save_source, texts
from tests.support.jobs import train
from tests.support.models import CHATML, tiny_model, tiny_tokenizer
from tests.support.reference import relative_distance

pytestmark = pytest.mark.gpu
COMPILED = "compile=true"


def save(folder, family="llama"):
    """With heads that our own attention kernels take."""
    tokenizer = tiny_tokenizer(chat_template=CHATML)
    tiny_model(family, vocab_size=len(tokenizer), head_dim=64).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def assert_tracks_a_cpus_run(config, tmp_path, ranks):
    job = train(config, COMPILED, ranks=ranks, gpu=True)
    exact = train(config, "precision=fp32", f"save_folder={tmp_path / 'exact'}")

    assert job.steps[0]["loss"] == pytest.approx(exact.steps[0]["loss"], rel=2e-2)
    assert relative_distance(job.gradients[0], exact.gradients[0]) < 5e-2
    assert job.evaluations[-1]["eval_loss"] == pytest.approx(exact.evaluations[-1]["eval_loss"], rel=5e-2)
    assert job.fast_paths.compiled, job.fast_paths.description
    return job


@pytest.mark.parametrize(
    ("family", "ranks", "has_adapter"), [("llama", 1, False), ("mistral", 2, True), ("gemma2", 1, False)]
)
def test_dpo_shares_its_prefixes_and_starts_at_log_2(family, ranks, has_adapter, tmp_path):
    config = config_for(tmp_path, source := save(tmp_path / "model", family), {"name": "dpo"})
    if has_adapter:
        config["model"]["pretrained_lora_id_or_path"] = str(plain_adapter(source, tmp_path / "adapter"))
    job = assert_tracks_a_cpus_run(config, tmp_path, ranks)

    assert job.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert "with flash attention; shared prefixes" in job.fast_paths.description


@pytest.mark.parametrize(("name", "ranks"), [("kto", 2), ("reward", 1), ("distill", 1), ("distill", 2)])
def test_the_other_objectives_track_a_cpus_run(name, ranks, tmp_path):
    teacher = {"teacher": save_another(tmp_path / "teacher")} if name == "distill" else {}
    assert_tracks_a_cpus_run(config_for(tmp_path, save(tmp_path / "model"), {"name": name} | teacher), tmp_path, ranks)


def test_an_encoder_classifies_as_on_a_cpu(tmp_path):
    config = config_for(tmp_path, save_source("bert", tmp_path / "model"), {"name": "classify"}, *[texts("single")] * 2)
    assert_tracks_a_cpus_run(config, tmp_path, ranks=1)
