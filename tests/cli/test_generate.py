"""`llmft generate`, against a plain greedy loop."""

import shutil

import peft
import pytest
import torch
import transformers

from tests.support.jobs import command, export, job_config, train
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.reference import load_plain
from tests.support.resuming import train_until
from tests.support.talking import chat, plain_answer, talking_config

ADAPTER = ["model.peft_config={peft_type: LORA, r: 4, target_modules: all-linear}", "export.merge_adapter=false"]


def generate(source, *options, prompt="say ab"):
    result = command("generate", source, prompt, "--max-new-tokens", 8, *options)
    assert result.returncode == 0, result.stderr
    return result.stdout.removesuffix("\n")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return train(talking_config(tmp_path_factory.mktemp("talking")), "max_duration=40ba")


def test_a_trained_model_gives_its_answer_and_stops(job):
    result = command("generate", job.folder, "say hello")

    assert (result.returncode, result.stdout, result.stderr) == (0, "the hello hello\n", "")
    assert f"llmft generate {job.folder} " in job.output


@pytest.mark.parametrize(
    ("options", "text"), [(["--system", "be user"], chat("say ab", "be user")), (["--raw"], "say ab")]
)
def test_the_prompt_is_built_as_the_options_say(options, text, job):
    assert generate(job.folder / "hf", *options) == plain_answer(job.folder / "hf", text, 8)


def test_a_cut_answer_says_so_and_a_temperature_samples(job):
    assert "cut off" in command("generate", job.folder, "say hello", "--max-new-tokens", 1).stderr
    assert generate(job.folder, "--temperature", 50) != generate(job.folder)


@pytest.mark.sweep
def test_an_unfinished_run_answers_from_its_newest_checkpoint_and_not_its_old_export(tmp_path):
    config = talking_config(tmp_path)
    old = generate(train(config, "max_duration=1ba").folder)
    job = train_until(9, config, "max_duration=20ba")
    export(job.folder, "--out", tmp_path / "newest")

    assert generate(job.folder) == plain_answer(tmp_path / "newest", chat("say ab"), 8) != old


@pytest.mark.sweep
def test_a_run_in_its_models_own_folder_answers_with_its_result(job, tmp_path):
    config = talking_config(tmp_path)
    folder = config["model"]["pretrained_model_name_or_path"]
    untrained = generate(folder)
    train(config, "max_duration=40ba", f"save_folder={folder}")

    assert generate(folder) == generate(job.folder) != untrained


@pytest.mark.sweep
def test_an_adapter_answers_with_its_base_which_may_have_moved(tmp_path):
    job = train(talking_config(tmp_path), *ADAPTER)
    adapter = job.folder / "hf"
    model = peft.PeftModel.from_pretrained(load_plain(tmp_path / "model"), adapter)
    expected = plain_answer(adapter, chat("say ab"), 8, model=model)

    assert expected != plain_answer(tmp_path / "model", chat("say ab"), 8)
    assert generate(job.folder) == generate(adapter) == expected
    moved = shutil.move(tmp_path / "model", tmp_path / "moved")
    for source in (job.folder, adapter):
        assert "--base" in command("generate", source, "say ab").stderr
        assert generate(source, "--base", moved) == expected


@pytest.mark.sweep
def test_an_adapter_with_a_borrowed_templates_tokens_answers_as_its_merged_model(tmp_path):
    lender = tiny_tokenizer(chat_template=CHATML.replace("<|im_end|>", "<|turn|>"))
    lender.add_special_tokens({"additional_special_tokens": ["<|turn|>"]})
    lender.save_pretrained(tmp_path / "lender")
    job = train(talking_config(tmp_path, template=None), *ADAPTER, f"tokenizer.chat_template={tmp_path / 'lender'}")

    assert generate(job.folder / "hf") == generate(job.folder) != ""


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "text"), [("opt", "say ab\n"), ("t5", "say ab")])
def test_without_a_template_the_prompt_is_as_in_training(family, text, tmp_path):
    job = train(talking_config(tmp_path, family))

    assert generate(job.folder) == plain_answer(job.folder / "hf", text, 8, family) != ""


@pytest.mark.sweep
def test_a_masked_model_fills_in_its_masks(tmp_path):
    folder = train(talking_config(tmp_path, "distilbert", [{"text": "say hello please"}] * 7)).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "hf")
    logits = load_plain(folder / "hf", transformers.AutoModelForMaskedLM)(torch.tensor([tokenizer.encode("say<mask>")]))

    assert generate(folder, prompt="say<mask>") == "say" + tokenizer.decode(logits.logits[0, -1].argmax())
    assert "put that in the prompt" in command("generate", folder, "say").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "PROMPT: it is empty"),
        (["x " * 300], "the model takes 256"),
        (["hello", "--base", "other"], "--base: this is a whole model"),
        (["hello", "--raw", "--system", "x"], "--system: --raw adds nothing"),
        (["--input", "rows.csv", "--out", "answers.xlsx"], "--out: the answers are written as JSONL"),
        (["hello", "--temperature", "nan"], "--temperature: NaN is not valid"),
    ],
)
def test_a_wrong_argument_is_one_line_and_status_2(arguments, message, job):
    result = command("generate", job.folder, *arguments)

    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_what_cannot_answer_is_named(tmp_path, saved_model):
    job = train(job_config(tmp_path, saved_model("llama")))

    assert "llmft generate" not in job.output
    assert "has no tokenizer" in command("generate", job.folder, "hello").stderr
    assert "there is no checkpoint in" in command("generate", tmp_path, "hello").stderr
    assert "`hf download OWNER/NAME`" in command("generate", "an-owner/a-model", "hello").stderr
