"""Every key of a row is used, listed as unused, or refused."""

import pytest

from llmft import ConfigError
from llmft.config import DatasetConfig
from llmft.data.pipeline import load_dataset
from llmft.data.read.values import RowError
from llmft.data.shape.keys import parse_row
from llmft.data.shape.rows import ChatRow, PromptRow, TextRow
from llmft.data.tokenize.samples import SampleMaker
from tests.support.chats import reply, user
from tests.support.jobs import write_rows
from tests.support.models import CHATML, tiny_tokenizer

PAIR, CHAT = {"prompt": "Q", "response": "A"}, {"messages": [user("Q"), reply("A")]}
TWO_ROUNDS = ChatRow([user("Tea?"), reply("Four."), user("Q"), reply("A")])
PREFERENCE = {
    "conversations": [{"from": "human", "value": "Q"}],
    "chosen": {"from": "gpt", "value": "A"},
    "rejected": {"from": "gpt", "value": "B"},
}


@pytest.mark.parametrize(
    ("record", "columns", "row", "unused"),
    [
        ({"instruction": "Q", "output": "A", "history": [["Tea?", "Four."]]}, {}, TWO_ROUNDS, []),
        (PAIR | {"History": '[["Tea?", "Four."]]'}, {}, TWO_ROUNDS, []),
        (PAIR | {"history": TWO_ROUNDS.messages[:2]}, {}, TWO_ROUNDS, []),
        ({"instruction": "Q", "output": "A", "history": []}, {}, PromptRow("Q", "A"), []),
        (
            {"instruction": "Q", "context": "C", "response": "A", "category": "x"},
            {},
            PromptRow("Q\n\nC", "A"),
            ["category"],
        ),
        (
            PAIR | {"id": 1, "label": "sport", "text": "Q A", "input": "", "images": []},
            {},
            PromptRow("Q", "A"),
            ["id", "label", "text", "input", "images"],
        ),
        (CHAT | {"prompt": "Q"}, {}, ChatRow(CHAT["messages"]), ["prompt"]),
        ({"text": "T", "label": 1}, {}, TextRow("T"), ["label"]),
        ({"text": "T", "prompt": "Q"}, {"text": "text"}, TextRow("T"), ["prompt"]),
        (PREFERENCE, {"response": "chosen"}, ChatRow(CHAT["messages"]), ["rejected"]),
        (PAIR | {"better": "B"}, {"response": "better"}, PromptRow("Q", "B"), ["response"]),
    ],
)
def test_a_row_is_read_for_what_it_means(record, columns, row, unused):
    assert parse_row(record, columns) == row
    assert list(parse_row(record, columns).unused) == unused


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"prompt": "2+2?", "completion": "5", "label": False}, ["label"], "label says whether the answer is good"),
        (CHAT | {"Label": "TRUE"}, ["label"], "label says whether"),
        (PREFERENCE | CHAT | {"conversations": None}, ["chosen", "rejected"], "chosen and rejected, .*dpo"),
        ({"prompt": "Q3", "reponse": "A3", "text": "n3"}, ["prompt"], "read as text, so prompt would be left out"),
        ({"prompt": "Q", "answer": "A", "text": "Q A"}, ["prompt", "answer"], "read as text"),
        *(
            (PAIR | {key: ["x.png"] if key == "images" else "more"}, [key], f"so {key} would")
            for key in ("context", "input", "images", "reasoning")
        ),
        (CHAT | {"response": "B"}, ["response"], "read as a chat, so response would"),
        ({"messages": [{"role": "system", "content": "S"}, *CHAT["messages"]], "system": "T"}, ["system"], "so system"),
        ({"messages": [user("Q"), reply("A") | {"train": False}]}, ["train"], "message 2 has train.*weight: 0"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1]}, ["completion_mask"], "so completion_mask would"),
    ],
)
def test_a_key_that_changes_a_rows_meaning_is_refused_until_it_is_ignored(record, keys, message):
    with pytest.raises(RowError, match=rf"{message}.*dataset\.ignore_columns"):
        parse_row(record, {})

    maker = SampleMaker(DatasetConfig(ignore_columns=keys), "dataset", None, max_seq_len=9, vocab_size=9)
    [row] = maker.row("line 1", record).rows
    assert set(keys) <= set(map(str.lower, row.unused))


def test_no_message_guesses_a_mapping():
    with pytest.raises(RowError) as refusal:
        parse_row({"task": "Q", "background": "C", "solution": "A"}, {})

    assert "background" not in str(refusal.value).partition("columns")[2]


@pytest.fixture
def load(tmp_path):
    def load(name, **settings):
        config = DatasetConfig(path=str(tmp_path / name), **settings)
        return load_dataset(
            SampleMaker(config, "dataset", tiny_tokenizer(chat_template=CHATML), max_seq_len=99, vocab_size=999)
        )

    return load


def test_the_summary_lists_every_unused_key(load, tmp_path):
    named = {"messages": [user("Q") | {"mood": "calm"}, reply("A")]}
    write_rows(tmp_path / "rows.jsonl", [PAIR | {"id": 1}, PAIR | {"source": "x", "context": "C"}, named])

    assert (
        load("rows.jsonl", ignore_columns=["context"])
        .describe()
        .endswith("; unused keys: a message's mood, context, id and source")
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n[1]\n{"text": "d"}\nnull', [2, 4, 6]),
        ("a.json", '{"text": "a"}\n{\n "text": b,\n "x": {"text": "x"}\n}\n{"text": "c"}{"text": "d"}', [2]),
        ("a.csv", "text,id\na,1\nb,2,3\nc,4\nd,5\n", [3]),
    ],
)
def test_lines_that_cannot_be_read_can_be_skipped_and_are_listed(name, content, lines, load, tmp_path):
    (tmp_path / name).write_text(content)
    write_rows(tmp_path / "clean.jsonl", [{"text": text} for text in "acd"])

    dataset = load(name, bad_rows="skip")

    assert dataset.fingerprint() == load("clean.jsonl").fingerprint()
    assert list(dataset.summary.bad_rows) == [f"{tmp_path / name} line {line}" for line in lines]
    with pytest.raises(ConfigError, match=f"line {lines[0]}: "):
        load(name)
