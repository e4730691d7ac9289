"""A chat of several sequences is one example, and the template's arguments reach all that renders one."""

import json

import pytest
import torch
import transformers

from llmft import ConfigError
from tests.support.chats import TOOLS, prompt_of, reply, results, user
from tests.support.jobs import LR, batches_of, command, job_config, train
from tests.support.models import CHATML, save_with_tokenizer, tiny_model
from tests.support.reference import likeliest_tokens, load_plain, plain_steps, relative_distance
from tests.support.resuming import assert_same_records, train_until
from tests.support.shards import command as with_config
from tests.support.shards import inspected, with_data, write_mds
from tests.support.templates import TEMPLATES, tokenizer_for

ROWS = [
    {"messages": [each for turn in range(1 + number % 3) for each in (user(f"Q{number}"), reply(f"A{turn}", "so"))]}
    for number in range(10)
]


def config_for(name, folder, rows=ROWS):
    (tokenizer := tokenizer_for(TEMPLATES[name][0])).save_pretrained(folder / "model")
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(folder / "model")
    return job_config(folder, folder / "model", rows)


@pytest.mark.sweep(ci="3-")
@pytest.mark.parametrize(
    ("ranks", "overrides"), [(1, []), (3, ["device_train_microbatch_tokens=48"]), (2, ["packing=false"])]
)
def test_its_sequences_train_as_a_plain_loop_trains_them_and_count_once(ranks, overrides, tmp_path):
    config = config_for("drops earlier reasoning", tmp_path)
    examples = [example.get("sequences", [example]) for example in inspected(config)["examples"]]
    job = train(config, *overrides, ranks=ranks)

    batches = [[sequence for example in batch for sequence in example] for batch in batches_of(examples)]
    model = load_plain(tmp_path / "model").train()
    steps = plain_steps(model, batches, torch.optim.SGD(model.parameters(), LR))
    assert list(map(len, examples)) == [1 + number % 3 for number in range(10)]
    assert [step["examples"] for step in job.steps] == [7, 3]
    for record, gradients, plain, batch in zip(job.steps, job.gradients, steps, batches, strict=True):
        assert record["loss"] == pytest.approx(plain["loss"], rel=0, abs=1e-5)
        assert record["tokens"] == sum(len(sequence["input_ids"]) for sequence in batch)
        assert relative_distance(gradients, plain["gradients"]) < 1e-5


@pytest.mark.sweep
def test_it_stays_one_example_in_raw_and_in_prepared_shards(tmp_path):
    config = config_for("drops earlier reasoning", tmp_path)
    assert with_config("prepare", config, "--out", tmp_path / "prepared")[0] == 0
    expected = train(config).records

    for shards in (tmp_path / "prepared", write_mds(tmp_path / "raw", ROWS, {"messages": "json"})):
        in_shards = with_data(config, local=str(shards), shuffle=False) | {"save_folder": f"{shards}-run"}
        train_until(1, in_shards)
        assert_same_records(train(in_shards, ranks=2).records, expected)


def test_a_call_that_comes_late_in_shards_still_gives_the_export_its_stop_token(tmp_path):
    rows = [*ROWS * 4, {"messages": [user("Q"), reply(calls=[("count", "tea")])]}]
    shards = write_mds(tmp_path / "raw", rows, {"messages": "json"})
    job = train(with_data(config_for("the next header ends a turn", tmp_path), local=shards), "max_duration=1ba")

    stops = load_plain(job.folder / "hf").generation_config.eos_token_id
    assert transformers.AutoTokenizer.from_pretrained(job.folder / "hf").decode(stops) == "</s><|ask|><|seen|>"


@pytest.mark.sweep
def test_the_configs_arguments_reach_the_data_the_samples_and_generate_and_a_rows_own_win(tmp_path):
    rows = [ROWS[0] | {"chat_template_kwargs": {"effort": "little"}}, ROWS[0]]
    config = config_for("channels", tmp_path, rows) | {"tokenizer": {"chat_template_kwargs": {"effort": "much"}}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    texts = [tokenizer.decode(example["input_ids"]) for example in inspected(config)["examples"]]
    job = train(config, "samples={prompts: [Q0], max_new_tokens: 9}")

    def answer(effort):
        prompt = prompt_of(tokenizer, ROWS[0] | {"chat_template_kwargs": {"effort": effort}}, 1)
        model = load_plain(job.folder / "hf")
        return tokenizer.decode(likeliest_tokens(model, prompt, 9, model.generation_config.eos_token_id))

    assert [text.split()[1] for text in texts] == ["little", "much"]
    assert job.lines("samples.jsonl")[-1]["samples"][0]["answer"] == answer("much") != answer("some")
    for source in (job.folder / "hf", job.folder / "checkpoints/ba1"):
        assert command("generate", source, "Q0", "--max-new-tokens", 9).stdout == f"{answer('much')}\n"
    with pytest.raises(
        ConfigError, match=r"chat_template_kwargs: the chat template has no argument efort; write effort"
    ):
        train(config, "tokenizer.chat_template_kwargs.efort=much")


@pytest.mark.sweep
@pytest.mark.parametrize("template", [None, CHATML])
def test_the_template_that_a_refusal_names_trains_calls_and_reasoning(template, tmp_path):
    call = reply(reasoning="so", calls=[("count", "tea")])
    row = {"messages": [user("Q"), call, *results(call, "9"), reply("Nine.")], "tools": TOOLS}
    config = job_config(tmp_path, save_with_tokenizer("llama", tmp_path / "model", template), [row])
    config["model"]["config_overrides"] = {"max_position_embeddings": 2048}

    with pytest.raises(ConfigError, match=r"set tokenizer\.chat_template=chatml "):
        train(config)
    job = train(config, "tokenizer.chat_template=chatml")

    text = transformers.AutoTokenizer.from_pretrained(job.folder / "hf").apply_chat_template(
        row["messages"], tokenize=False
    )
    written = json.dumps({"name": "count", "arguments": {"item": "tea"}})
    assert f"<think>\nso\n</think>\n\n<tool_call>\n{written}\n</tool_call><|im_end|>" in text
