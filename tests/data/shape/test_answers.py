"""Pairs, labelled rows and prompts to answer: what each becomes, however it is written."""

import json

import pytest

from llmft import ConfigError
from llmft.config import DatasetConfig
from llmft.data.classes import settle_classes
from llmft.data.pipeline import records_of
from llmft.data.read.values import RowError
from llmft.data.shape.answers import ObjectiveKeys
from llmft.data.shape.labels import MULTIPLE, SINGLE, Classes, Verdicts
from llmft.data.shape.prompts import Prompts
from llmft.data.shape.rows import ChatRow, PromptRow, TextRow
from llmft.data.tokenize.samples import SampleMaker
from tests.support.chats import reply, user
from tests.support.jobs import write_rows

PAIRS, MARGINS = ObjectiveKeys(("chosen", "rejected")), ObjectiveKeys(("chosen", "rejected"), "margin", 0)
CLASSES = Classes(labels=("a", "b"), problem_type=SINGLE)
Q, A, B, SYSTEM = user("Q"), reply("A"), reply("B"), {"role": "system", "content": "S"}
PAIR, CHATS = {"prompt": "Q", "chosen": "A", "rejected": "B"}, {"chosen": [Q, A], "rejected": [Q, B]}


def maker(keys, **settings):
    return SampleMaker(DatasetConfig(**settings), "dataset", None, max_seq_len=9, vocab_size=9, keys=keys)


def split(record, keys=None, **settings):
    return maker(keys, **settings).row("line 1", record)


def said(row):
    """With the trained replies in brackets."""
    messages = (row if isinstance(row, ChatRow) else row.as_chat()).messages
    return " ".join(
        f"⟦{each['content']}⟧" if each["role"] == "assistant" and each.get("weight") != 0 else each["content"]
        for each in messages
    )


@pytest.mark.parametrize("in_cells", [False, True])
@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"prompt": [Q]} | CHATS, {}),
        ({"prompt": [{"from": "human", "value": "Q"}]} | CHATS, {}),
        ({"messages": [Q, A]} | CHATS, {}),
        ({"start": [Q]} | CHATS, {"prompt": "start"}),
        ({"start": [Q]} | CHATS, {"messages": "start"}),
        ({"prompt": [Q], "chosen": A, "rejected": [B]}, {}),
        ({"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}, "rejected": B}, {}),
    ],
)
def test_a_pair_has_its_prompt_once_from_json_and_from_a_table(record, columns, in_cells):
    record = {key: json.dumps(value) if in_cells else value for key, value in record.items()}

    assert list(map(said, split(record, PAIRS, columns=columns).rows)) == ["Q ⟦A⟧", "Q ⟦B⟧"]


@pytest.mark.parametrize(
    ("answers", "keys"),
    [({"response": "A"}, None), ({"chosen": "A", "rejected": "B"}, PAIRS), ({"response": "A", "label": 0}, Verdicts())],
)
def test_a_cell_with_a_chat_to_answer_is_that_chat_beside_plain_answers_too(answers, keys):
    chat = [SYSTEM, Q, B, user("R")]
    in_a_cell = split({"prompt": json.dumps(chat)} | answers, keys)

    assert in_a_cell == split({"prompt": chat} | answers, keys)
    assert said(in_a_cell.rows[0]) == "S Q B R ⟦A⟧"


@pytest.mark.parametrize(
    "prompt",
    [
        json.dumps([Q, B]),
        str([Q, B]),
        f"{json.dumps([Q])} Is it rude? [yes/no]",
        '[{"role": "button", "content": "OK"}]',
    ],
)
def test_a_transcript_to_talk_about_stays_text(prompt):
    assert split({"prompt": prompt, "response": "A"}).rows == [PromptRow(prompt, "A")]


@pytest.mark.parametrize("keys", [None, Prompts()])
def test_an_instruction_is_always_text(keys):
    record, columns = (
        {"prompt": json.dumps([Q]), "completion": "A"},
        {"instruction": "prompt", "response": "completion"},
    )

    assert split(record, keys, columns=columns).rows == [PromptRow(record["prompt"], "A")]


@pytest.mark.parametrize(
    ("start", "others", "ignored"),
    [
        ("", {"score": 1, "tags": []}, []),
        ("", {"id": "x"}, ["id"]),
        ("Human: Q\nAssistant: ", {"id": "0f" * 20, "prompt": None}, []),
    ],
)
def test_a_pair_of_whole_texts_needs_no_prompt(start, others, ignored):
    rows = split({"chosen": f"{start}A", "rejected": f"{start}B"} | others, PAIRS, ignore_columns=ignored).rows

    assert rows == [TextRow(f"{start}A"), TextRow(f"{start}B")]


@pytest.mark.parametrize(
    "answer",
    [[A], [user("Q "), A], [{"tool_calls": [{"name": "f", "arguments": {"from": "NYC"}}], "role": "assistant"}]],
)
@pytest.mark.parametrize("keys", [None, Prompts()])
def test_a_cell_with_the_replys_messages_is_those_messages(answer, keys):
    assert split({"prompt": "Q", "response": json.dumps(answer)}, keys) == split(
        {"prompt": "Q", "response": answer}, keys
    )


@pytest.mark.parametrize("chat", [[Q, A], [B, Q, A]])
def test_a_chat_that_the_model_is_to_write_stays_text(chat):
    record = {"prompt": "Write a chat.", "response": json.dumps(chat)}

    assert split(record).rows == [PromptRow(*record.values())]


def test_an_answer_may_be_the_whole_chat():
    [row] = split({"prompt": [Q, B, user("R")], "completion": [Q, B, user("R"), A]}).rows

    assert said(row) == "Q B R ⟦A⟧"


def test_all_of_a_longer_answer_is_trained_beside_a_plain_one():
    steps = [reply("call"), {"role": "tool", "content": "result"}, A]

    assert list(map(said, split(PAIR | {"chosen": steps}, PAIRS).rows)) == ["Q ⟦call⟧ result ⟦A⟧", "Q ⟦B⟧"]


@pytest.mark.parametrize("answer", ['[{"role": "admin"}]', '{"content": "x"}', '{"from": "EUR", "value": 5}'])
def test_an_answer_in_json_stays_text_unless_it_is_messages(answer):
    assert split(PAIR | {"chosen": answer}, PAIRS).rows[0] == PromptRow("Q", answer)


def test_an_ignored_key_has_no_part_in_any_objectives_row():
    def ignoring(key, record, keys):
        return split(record, keys, ignore_columns=[key.upper()])

    assert ignoring("margin", PAIR | {"margin": 2}, MARGINS).number == 0
    assert ignoring("label", PAIR | {"label": 1}, Verdicts()).numbers_apart == (1, 0)
    assert ignoring("text_pair", {"text": "T", "text_pair": "P", "label": "a"}, CLASSES).rows == [TextRow("T")]
    for key, record in (("prompt", CHATS), ("response", PAIR)):
        rows = ignoring(key, record | {key: "other"}, PAIRS).rows
        assert [(said(row), row.unused) for row in rows] == [("Q ⟦A⟧", (key,)), ("Q ⟦B⟧", (key,))]
    asked = ignoring("messages", {"prompt": "P", "messages": [Q]}, Prompts())
    assert (asked.rows[0].prompt, asked.columns) == ("P", {"messages": [Q]})


@pytest.mark.parametrize(
    ("record", "columns", "response"),
    [
        ({"prompt": "Q", "response": ""}, {}, None),
        ({"prompt": "Q", "response": float("nan")}, {}, None),
        ({"prompt": "Q", "response": "old", "new": "A"}, {"completion": "new"}, "A"),
        ({"prompt": "Q", "response": "old", "output": "other", "new": ""}, {"response": "new"}, None),
        ({"prompt": "Q", "messages": [Q, A]}, {}, "A"),
        ({"prompt": [Q], "response": '{"role": "cook", "content": "x"}'}, {}, '{"role": "cook", "content": "x"}'),
        ({"prompt": json.dumps([Q]), "completion": json.dumps([Q, A])}, {}, [Q, A]),
    ],
)
def test_scorers_get_the_answer_that_is_named_or_none(record, columns, response):
    assert split(record, Prompts(), columns=columns).columns["response"] == response


def test_a_stray_word_does_not_turn_numbers_to_predict_into_classes():
    found = {"0.5", "1.25", "2", "unsure"}

    with pytest.raises(ConfigError, match=r'"unsure" is no number; set objective\.problem_type'):
        Classes().settled(found)
    assert Classes(problem_type=SINGLE).settled(found).labels == ("0.5", "1.25", "2", "unsure")


def test_nor_do_decimal_commas():
    with pytest.raises(ConfigError, match=r'labels such as "0,5" may be numbers or several classes'):
        Classes().settled({"0,5", "1,25", "2"})


@pytest.mark.parametrize(
    ("found", "problem", "message"),
    [
        (("pos", "neg", "Pos"), "auto", 'labels "Pos" and "pos" differ only in case'),
        (("-1", "0", "1"), SINGLE, '"-1" may mean that a row has none'),
        (("0", "1", "#N/A"), "auto", '"#N/A" may mean that a row has none'),
        (("a", "b", "NA"), "auto", '"NA" may mean that a row has none'),
        (("a, b", "a", "b"), "auto", '"a, b" may be several classes'),
        (("a|b", "c"), MULTIPLE, "may be several classes"),
        (("12%", "50%"), "auto", '"12%", may be numbers to predict'),
        (("$3.50", "$1,200.00"), "auto", "may be numbers to predict"),
    ],
)
def test_classes_that_may_mean_something_else_must_be_listed(found, problem, message):
    with pytest.raises(ConfigError, match=f"{message}.* objective.labels"):
        Classes(problem_type=problem).settled(set(found))
    assert Classes(labels=found, problem_type=problem).settled(set(found)).labels == found


@pytest.mark.parametrize("found", [("-1", "1"), ("-2", "-1", "0"), ("Home", "Home, Garden", "Na", "None")])
def test_other_classes_need_no_list(found):
    assert Classes().settled(set(found)).labels == found


def test_a_row_that_is_skipped_brings_no_class(tmp_path):
    rows = [{"text": "a", "label": "tea"}, {"text": "b", "label": "coffee"}, {"label": "and milk"}]
    dataset = DatasetConfig(path=write_rows(tmp_path / "rows.jsonl", rows), bad_rows="skip")

    assert settle_classes(Classes(), dataset).labels == ("coffee", "tea")


def test_classes_of_one_number_have_one_order():
    names = [f"1.1{'0' * zeros}" for zeros in range(9)]

    assert Classes(problem_type=SINGLE).settled({"10", "2", *names}).labels == (*names, "2", "10")


@pytest.mark.parametrize(
    ("record", "keys", "columns", "message"),
    [
        ({"prompt": [SYSTEM, Q]} | CHATS, PAIRS, {}, "the answer repeats a part of the prompt"),
        (PAIR | {"chosen": str([Q, A])}, PAIRS, {}, "chosen is .* not valid JSON"),
        (PAIR | {"prompt": str([Q])}, PAIRS, {}, "prompt is .* not valid JSON"),
        (PAIR | {"prompt": None}, PAIRS, {}, "prompt is null"),
        ({"Query": "Q", "chosen": "A", "rejected": "B"}, PAIRS, {}, "the row has no prompt, .* {prompt: Query}"),
        (
            {"id": "a1", "ask": "Is it so?", "chosen": "It is", "rejected": "It isn't"},
            Verdicts(),
            {},
            ".* ask would be left out",
        ),
        ({"turns": [Q], "chosen": "A", "rejected": "B"}, PAIRS, {}, ".* turns would be left out"),
        ({"prompt": str([Q])}, Prompts(), {}, "prompt is .* not valid JSON"),
        (PAIR | {"rejected": False}, PAIRS, {}, "rejected is false, not text"),
        ({"chosen": "A", "rejected": "\ud800"}, PAIRS, {}, "rejected holds half"),
        ({"messages": [Q, A], "chosen": "C", "rejected": "B"}, PAIRS, {}, "chosen has no prompt to answer; end the"),
        (PAIR, PAIRS, {"prompt": "q"}, 'columns.prompt names "q", but the keys are prompt, chosen and rejected'),
        (PAIR, PAIRS, {"response": "chosen"}, "columns.response has no use beside chosen and rejected"),
        (PAIR | {"gap": 2}, MARGINS, {"margin": "Gep"}, 'columns.margin names "Gep"'),
        ({"text": "T", "claim": "C", "label": "a"}, CLASSES, {"text_pair": "clam"}, 'columns.text_pair names "clam"'),
        (PAIR | {"margin": 10**400}, MARGINS, {}, "margin is 1000"),
        ({"messages": [Q, A], "prompt": "And then?"}, Prompts(), {}, ".* prompt would be left out"),
        ({"instruction": "Translate.", "prompt": "Q"}, Prompts(), {}, ".* instruction would be left out"),
        ({"prompt": "Q", "response": RowError("cell B2 is a fraction")}, Prompts(), {}, "cell B2"),
    ],
)
def test_what_would_be_misread_is_refused(record, keys, columns, message):
    with pytest.raises(ConfigError, match=f"line 1: {message}"):
        split(record, keys, columns=columns)


def test_an_encoding_without_an_effect_is_refused_for_prompts_too(tmp_path):
    (tmp_path / "rows.parquet").touch()

    with pytest.raises(ConfigError, match=r"dataset\.encoding: it is for text files"):
        records_of(maker(Prompts(), path=str(tmp_path / "rows.parquet"), encoding="cp1252"))
