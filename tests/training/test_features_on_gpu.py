"""On a GPU: the other kinds of model, compiled adapters, sample answers and `llmft generate`."""

import pytest

from tests.kinds.test_kinds import rows_for
from tests.model.lora.test_lora import with_lora
from tests.optim.test_groups import with_groups
from tests.support.jobs import assert_equals_plain_loop, command, job_config, train
from tests.support.models import auto_class, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import relative_distance
from tests.support.resuming import assert_same_records
from tests.support.talking import chat, plain_answer, talking_config
from tests.test_from_python import in_one_process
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
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_compiled_adapter_tracks_pefts_own_in_fp32(use_dora, ranks, saved_model, tmp_path):
    config = with_lora(job_config(tmp_path, saved_model("llama")), use_dora=use_dora)
    job = train(config, COMPILED, ranks=ranks, gpu=True)
    exact = train(config, "precision=fp32", "compile=false", f"save_folder={tmp_path / 'exact'}", gpu=True)

    assert [step["loss"] for step in job.steps] == pytest.approx([step["loss"] for step in exact.steps], rel=5e-3)
    # The second step's, since lora_A has no gradient in the first.
    assert relative_distance(job.gradients[1], exact.gradients[1]) < 5e-2
    assert job.fast_paths.compiled, job.fast_paths.description


@pytest.mark.parametrize(("ranks", "offload"), [(1, "none"), (2, "none"), (1, "cpu")])
def test_frozen_weights_and_groups_track_a_cpus_run(ranks, offload, tmp_path):
    tiny_model("mistral").bfloat16().save_pretrained(tmp_path / "model")
    config = with_groups(job_config(tmp_path, tmp_path / "model"))
    job = train(config, COMPILED, f"fsdp_config.offload={offload}", ranks=ranks, gpu=True)
    exact = train(config, "precision=fp32", f"save_folder={tmp_path / 'exact'}")

    assert [step["loss"] for step in job.steps] == pytest.approx([step["loss"] for step in exact.steps], rel=5e-3)
    assert relative_distance(job.gradients[0], exact.gradients[0]) < 5e-2
    assert job.fast_paths.compiled, job.fast_paths.description


def test_a_second_job_in_one_process_repeats_the_first(saved_model, tmp_path):
    jobs = [[COMPILED, "max_device_memory=4GiB", f"save_folder={tmp_path / name}"] for name in ("first", "second")]
    [(first, second)] = run_ranks(1, in_one_process, job_config(tmp_path, saved_model("llama")), jobs, gpu=True)

    assert_same_records(second.metrics, first.metrics, tolerance=5e-3)
    assert all("; compiled" in (run.folder / "starts.jsonl").read_text() for run in (first, second))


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
