"""What an evaluation tells beside its loss: token accuracy, perplexity and sample answers."""

import math

import pytest
import torch

from llmft import ConfigError
from tests.support.jobs import job_config, token_rows, train, write_rows
from tests.support.reference import load_plain
from tests.support.resuming import assert_bit_equal, assert_same_records, train_until
from tests.support.talking import chat, plain_answer, talking_config

ASK = "samples={prompts: [say ab, <b>], max_new_tokens: 6}"


@pytest.mark.sweep
@pytest.mark.parametrize(("ranks", "overrides"), [(1, []), (3, ["device_train_microbatch_size=1", "packing=false"])])
def test_accuracy_and_perplexity_are_a_plain_loops(ranks, overrides, tmp_path, saved_model):
    rows = token_rows(7)
    config = job_config(tmp_path, saved_model("llama"), rows) | {"optimizer": {"name": "adamw", "lr": 0.02}}
    config["eval_loader"] = {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", rows[:4])}}
    job = train(config, "max_duration=5ba", "eval_interval=5ba", *overrides, ranks=ranks)

    model, right, losses = load_plain(job.folder / "hf"), [], []
    for row in rows[:4]:
        labels = torch.tensor(row["labels"][1:])
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1][labels != -100]
        right += (logits.argmax(-1) == labels[labels != -100]).tolist()
        losses += torch.nn.functional.cross_entropy(logits, labels[labels != -100], reduction="none").tolist()
    [record] = job.evaluations
    assert 0 < sum(right) < len(right)
    assert record["eval_token_accuracy"] == pytest.approx(sum(right) / len(right))
    assert record["eval_perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-5)


@pytest.mark.sweep(ci="llama-2")
@pytest.mark.parametrize(
    ("family", "ranks", "overrides"),
    [
        ("mistral", 1, []),
        ("llama", 2, ["fsdp_config.activation_checkpointing=true"]),
        ("t5", 2, []),
        pytest.param("mistral", 2, ["model.peft_config={peft_type: LORA, r: 4}"], marks=pytest.mark.sweep),
        pytest.param("mistral", 2, ["fsdp_config.offload=cpu"], marks=pytest.mark.sweep),
        pytest.param("mistral", 3, ["fsdp_config.sharding_strategy=SHARD_GRAD_OP"], marks=pytest.mark.sweep),
        pytest.param("mistral", 2, ["fsdp_config.sharding_strategy=NO_SHARD"], marks=pytest.mark.sweep),
        pytest.param("mamba", 2, [], marks=pytest.mark.sweep),
        pytest.param("mixtral", 2, [], marks=pytest.mark.sweep),
    ],
)
def test_samples_before_and_after_are_the_plain_models(family, ranks, overrides, tmp_path):
    job = train(talking_config(tmp_path, family), ASK, *overrides, ranks=ranks)

    def expected(folder):
        text = {"llama": chat, "mistral": chat, "t5": str}.get(family, "{}\n".format)
        return [{"prompt": each, "answer": plain_answer(folder, text(each), 6, family)} for each in ("say ab", "<b>")]

    before, after = expected(tmp_path / "model"), expected(job.folder / "hf")
    assert before != after
    assert job.lines("samples.jsonl") == [{"step": 0, "samples": before}, {"step": 4, "samples": after}]


@pytest.mark.sweep
def test_samples_come_from_the_evaluation_set_change_no_result_and_stand_once_after_a_resume(tmp_path):
    config = talking_config(tmp_path) | {"eval_interval": "2ba", "save_interval": "1ba", "max_duration": "6ba"}
    config["model"]["config_overrides"] = {"attention_dropout": 0.3}
    rows = [{"prompt": "hello", "response": "ab"}, {"prompt": "and", "response": "the"}]
    config["eval_loader"] = {"dataset": {"path": write_rows(tmp_path / "eval.jsonl", rows)}}
    silent = train_until(None, config, f"save_folder={tmp_path / 'silent'}", ranks=2)

    train_until(3, config, "samples.prompts=1", ranks=2)
    job = train_until(None, config, "samples.prompts=1", ranks=2)

    assert_same_records(job.records, silent.records, tolerance=0)
    assert_bit_equal(job.probe.last, silent.probe.last)
    lines = job.lines("samples.jsonl")
    assert [line["step"] for line in lines] == [0, 2, 4, 6]
    answer = plain_answer(job.folder / "hf", chat("hello"), 64)
    assert lines[-1]["samples"] == [{"prompt": chat("hello"), "reference": "ab", "answer": answer}]
    assert [(start["step"], start["world_size"]) for start in job.lines("starts.jsonl")] == [(0, 2), (3, 2)]


def test_a_reference_is_whole_however_short_the_answers(tmp_path):
    job = train(talking_config(tmp_path), "samples={prompts: 1, max_new_tokens: 1}", "max_duration=1ba")

    assert job.lines("samples.jsonl")[0]["samples"][0]["reference"] == "the ab ab"


def test_samples_that_cannot_be_had_are_refused_before_the_run_starts(tmp_path, saved_model):
    with pytest.raises(ConfigError, match="samples: the model comes without a tokenizer"):
        train(job_config(tmp_path, saved_model("llama")), ASK)
    with pytest.raises(ConfigError, match=r"samples\.prompts: 'x x .* leaves it no room"):
        train(talking_config(tmp_path), f"samples.prompts=[{'x ' * 200}]", ranks=2)
    with pytest.raises(ConfigError, match="samples: a masked model writes no answers"):
        train(talking_config(tmp_path, "distilbert", [{"text": "say hello"}]), ASK)
    assert not (tmp_path / "run/run.json").exists()
