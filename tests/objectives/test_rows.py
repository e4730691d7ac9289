"""The rows of the built-in objectives as people write them, and the settings that cannot work."""

import pytest
import transformers

from llmft import ConfigError, load_config
from tests.objectives.test_equalities import config_for
from tests.support.chats import reply, user
from tests.support.jobs import train
from tests.support.models import save_with_tokenizer, tiny_tokenizer
from tests.support.objectives import labelled
from tests.support.shards import inspected

ASKED = [user("ab"), reply("please"), user("say")]
GOOD, BAD = reply("hello"), reply("answer")
SHAREGPT = [{"from": "human", "value": "say"}]


@pytest.fixture
def look(source, tmp_path):
    def look(name, rows, **dataset):
        config = config_for(tmp_path, source, {"name": name}, rows) | {"eval_loader": None, "max_seq_len": 40}
        config["train_loader"]["dataset"] |= dataset
        return inspected(config)

    return look


def trained(folder, sequence):
    return transformers.AutoTokenizer.from_pretrained(folder).decode([id_ for id_ in sequence["labels"] if id_ >= 0])


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "say", "chosen": "hello", "rejected": "answer"}, {}),
        ({"instruction": "say", "input": "", "output": "ab", "chosen": "hello", "rejected": "answer"}, {}),
        ({"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "hello"}, "rejected": BAD}, {}),
        ({"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}, {}),
        ({"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}, {}),
        ({"prompt": "ab", "chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD], "messages": [*ASKED, GOOD]}, {}),
        ({"Q": "say", "Better": "hello", "worse": "answer"}, {"prompt": "Q", "chosen": "better", "rejected": "worse"}),
    ],
    ids=["plain", "alpaca", "sharegpt", "messages", "implicit", "both", "columns"],
)
def test_only_a_pairs_last_replies_are_trained_however_it_is_written(row, columns, look, source):
    [pair], halves = (look(name, [row], columns=columns)["examples"] for name in ("dpo", "kto"))

    assert [trained(source, pair[side]) for side in ("chosen", "rejected")] == ["hello<|im_end|>", "answer<|im_end|>"]
    assert halves == [pair["chosen"] | {"label": True}, pair["rejected"] | {"label": False}]


def test_texts_without_a_prompt_have_their_common_start_as_one(look, source):
    [pair] = look("dpo", [{"chosen": "say ab hello", "rejected": "say ab answer"}])["examples"]

    assert [trained(source, pair[side]) for side in ("chosen", "rejected")] == [" hello</s>", " answer</s>"]


def test_a_label_is_about_the_last_reply(look, source):
    rows = [{"messages": [*ASKED, GOOD], "label": "TRUE"}, {"messages": [*ASKED, BAD], "kto_tag": 0}]

    found = [(trained(source, example), example["label"]) for example in look("kto", rows)["examples"]]

    assert found == [("hello<|im_end|>", True), ("answer<|im_end|>", False)]


@pytest.mark.parametrize("name", ["dpo", "reward"])
def test_pairs_that_teach_nothing_are_counted(name, look):
    long = "ab " * 50
    answers = [("hello", "ab"), ("hello", "hello"), (f"{long}hello", f"{long}please")]

    summary = look(name, [{"prompt": "say", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers])

    assert summary["dropped"] == {"with equal answers": 1, "with answers that are equal within max_seq_len": 1}


@pytest.mark.parametrize(
    ("objective", "rows", "message"),
    [
        ({"name": "dpo"}, [{"prompt": "say", "chosen": "ab"}], "line 1: the objective needs rejected"),
        ({"name": "dpo"}, [{"question": "say", "chosen": "ab", "rejected": "hello"}], "question would be left out"),
        ({"name": "dpo"}, [{"text": "say", "chosen": "ab", "rejected": "hello"}], "text would be left out"),
        ({"name": "dpo"}, [{"chosen": [user("ab"), GOOD], "rejected": [user("say"), GOOD]}], "differ before any reply"),
        ({"name": "kto"}, [labelled()[0] | {"label": "maybe"}], 'line 1: label is "maybe"; write true'),
        ({"name": "kto"}, labelled()[1:3], "every label is true"),
        ({"name": "dpo", "beta": 0}, None, r"objective\.beta: 0 is not valid; use a number above 0"),
        ({"name": "dpo", "loss": "sigmod"}, None, "Did you mean sigmoid"),
        ({"name": "dpo", "label_smoothing": 0.1}, None, "the loss sigmoid has none"),
        ({"name": "sft", "beta": 0.1}, None, r"objective\.beta: sft takes no settings; .* set objective\.name"),
        ({"name": "orpo", "reference": "m"}, None, r"objective\.reference: unknown key"),
        ({"name": "distill"}, None, r"objective\.teacher: missing"),
        ({"name": "distill", "teacher": "./nowhere"}, None, r"^objective\.teacher: .*nowhere"),
    ],
)
def test_what_cannot_work_is_refused(objective, rows, message, source, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(config_for(tmp_path, source, objective, rows))


@pytest.mark.parametrize(("name", "key"), [("distill", "teacher"), ("dpo", "reference")])
def test_a_model_with_another_vocabulary_is_refused(name, key, source, tmp_path):
    tiny_tokenizer("prefix_space").save_pretrained(save_with_tokenizer("mistral", tmp_path / "other"))

    with pytest.raises(ConfigError, match=f"objective.{key}: .* has another vocabulary"):
        train(config_for(tmp_path, source, {"name": name, key: str(tmp_path / "other")}))


def test_an_unset_rate_is_the_objectives(source, tmp_path):
    def rate(name, optimizer=None):
        return load_config(config_for(tmp_path, source, {"name": name}) | {"optimizer": optimizer}).optimizer.lr

    assert [rate("sft"), rate("dpo"), rate("reward", {"name": "adamw_8bit"}), rate("dpo", {"lr": 2e-5})] == [
        2e-5,
        1e-6,
        1e-4,
        2e-5,
    ]
