"""On a GPU: the other kinds of model, compiled adapters, sample answers and `llmft generate`."""

import pytest

from tests.kinds.test_kinds import rows_for
from tests.model.lora.test_lora import with_lora
from tests.support.jobs import assert_equals_plain_loop, command, job_config, train
from tests.support.models import auto_class
from tests.support.reference import relative_distance
from tests.support.talking import chat, plain_answer, talking_config
from tests.training.test_on_gpu import COMPILED, assert_close_to_plain_loop
from tests.training.test_samples import ASK

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "ranks"), [("bart", 1), ("bart", 2), ("roberta", 1), ("distilbert", 2)])
def test_encoder_decoder_and_masked_models_track_the_plain_loop(family, ranks, saved_model, tmp_path):
    rows = rows_for(family)
    job = train(job_config(tmp_path, saved_model(family), rows), f"compile={ranks == 1}", ranks=ranks, gpu=True)

    assert_close_to_plain_loop(job, saved_model(family), rows, auto_class(family))
    assert job.fast_paths.compiled == (ranks == 1), job.fast_paths.description


def test_t5_equals_the_plain_loop_in_fp32(saved_model, tmp_path):
    """Its attention is not scaled, so even plain autocast moves this tiny one's gradient by 7%."""
    config = job_config(tmp_path, saved_model("t5"), rows_for("t5"))
    job = train(config, "precision=fp32", "compile=false", ranks=2, gpu=True)

    assert_equals_plain_loop(job, saved_model("t5"), rows_for("t5"), auto_class("t5"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_compiled_adapter_tracks_pefts_own_in_fp32(ranks, saved_model, tmp_path):
    config = with_lora(job_config(tmp_path, saved_model("llama")))
    job = train(config, COMPILED, ranks=ranks, gpu=True)
    exact = train(config, "precision=fp32", "compile=false", f"save_folder={tmp_path / 'exact'}", gpu=True)

    assert [step["loss"] for step in job.steps] == pytest.approx([step["loss"] for step in exact.steps], rel=5e-3)
    # The second step's, since lora_A has no gradient in the first.
    assert relative_distance(job.gradients[1], exact.gradients[1]) < 5e-2
    assert job.fast_paths.compiled, job.fast_paths.description


def test_two_nccl_ranks_write_the_plain_models_samples(tmp_path):
    job = train(talking_config(tmp_path), ASK, "precision=fp32", "compile=false", ranks=2, gpu=True)

    for line, folder in zip(job.lines("samples.jsonl"), (tmp_path / "model", job.folder / "hf"), strict=True):
        expected = [plain_answer(folder, chat(prompt), 6) for prompt in ("say ab", "<b>")]
        assert [sample["answer"] for sample in line["samples"]] == expected


def test_a_compiled_run_gives_its_learnt_answer_as_a_sample_and_from_the_command(tmp_path):
    settings = [COMPILED, "max_duration=60ba", "samples.prompts=[say hello]"]
    job = train(talking_config(tmp_path), *settings, gpu=True)

    assert job.lines("samples.jsonl")[-1]["samples"] == [{"prompt": "say hello", "answer": "the hello hello"}]
    assert command("generate", job.folder, "say hello", gpu=True).stdout == "the hello hello\n"
