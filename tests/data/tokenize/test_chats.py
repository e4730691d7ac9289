"""Chats in every spelling, and those that are refused."""

import json

import pytest

from llmft import ConfigError
from llmft.config import DatasetConfig
from llmft.data.pipeline import load_dataset
from llmft.data.tokenize.samples import SampleMaker
from tests.support.chats import reply, targets_of, user
from tests.support.jobs import write_rows
from tests.support.models import CHATML
from tests.support.templates import NULL_BESIDE_CALLS, TEMPLATES, tokenizer_for

TOOL = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo", "days": 1, "unit": None}}
RENDERED_CALL = f"<tool_call>{json.dumps(CALL)}</tool_call>"


@pytest.fixture
def encode(tmp_path):
    def encode(rows, template, **settings):
        tokenizer = tokenizer_for(TEMPLATES[template][0] if template in TEMPLATES else template)
        config = DatasetConfig(path=write_rows(tmp_path / "rows.jsonl", rows), **settings)
        return load_dataset(SampleMaker(config, "dataset", tokenizer, max_seq_len=2048, vocab_size=2000)), tokenizer

    return encode


def trained_texts(example, tokenizer):
    return [tokenizer.decode(written) for _, written in targets_of(example)]


def with_call(reply, tools=({"type": "function", "function": TOOL},)):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant"} | reply, {"role": "tool", "content": "rain"}]
    return {"messages": [*turns, {"role": "assistant", "content": "A"}], "tools": list(tools)}


def test_every_spelling_of_a_tool_call_gives_the_templates_own_rendering(encode):
    plain = with_call({"content": "", "tool_calls": [{"type": "function", "function": CALL}]})
    as_text = CALL | {"arguments": json.dumps(CALL["arguments"])}
    sharegpt = zip(["Human", "function_call", "observation", "gpt"], ["Q", json.dumps(CALL), "rain", "A"], strict=True)
    rows = [
        plain,
        with_call({"content": None, "tool_calls": [{"id": "1", "function": as_text}]}),
        with_call({"tool_calls": [CALL]}, tools=[TOOL]),
        with_call({"function_call": as_text}),
        with_call({"tool_calls": [{"name": "weather", "args": CALL["arguments"]}]}),
        {"conversations": [{"from": role, "value": value} for role, value in sharegpt], "tools": json.dumps([TOOL])},
    ]
    dataset, tokenizer = encode(rows, TEMPLATES["calls"][0])
    expected = tokenizer.apply_chat_template(plain["messages"], tools=plain["tools"], return_dict=True)["input_ids"]

    for example in dataset:
        assert example.input_ids.tolist() == expected
        assert trained_texts(example, tokenizer) == [f"{RENDERED_CALL}<|im_end|>", "A<|im_end|>"]
    assert not dataset.summary.findings


def test_a_template_may_want_null_beside_a_call_and_gets_a_result_as_json(encode):
    row = with_call({"tool_calls": [CALL]})
    row["messages"][2]["content"] = [{"text": "a", "likes": 3}]
    dataset, tokenizer = encode([row], NULL_BESIDE_CALLS)

    assert (
        trained_texts(dataset[0], tokenizer)[0]
        == f"<tool_call>weather {json.dumps(CALL['arguments'])}</tool_call><|im_end|>"
    )
    assert '[{"text": "a", "likes": 3}]' in tokenizer.decode(dataset[0].input_ids)


def test_a_call_that_changes_earlier_turns_trains_none_of_them(encode):
    template = "{{ 'busy' if messages[-1].tool_calls else 'done' }}" + TEMPLATES["calls"][0]
    row = with_call({"tool_calls": [CALL]})
    dataset, tokenizer = encode([row | {"messages": row["messages"][:2]}], template)

    assert trained_texts(dataset[0], tokenizer) == [f"{RENDERED_CALL}<|im_end|>"]


def test_other_spellings_of_a_plain_chat(encode):
    turns = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "12"},
    ]
    rows = [
        {"messages": turns},
        {"Messages": [{"Role": turn["role"].upper(), "Content": turn["content"]} for turn in turns]},
        {"messages": json.dumps(turns)},
        {"messages": [*turns[:2], {"role": "assistant", "content": [{"type": "text", "text": "1"}, "2"]}]},
        {"messages": [*turns[:2], {"role": "assistant", "content": [{"type": "text", "value": "12"}]}]},
        {"messages": turns[:2], "response": "12"},
        {"system": "S", "prompt": "Q", "response": turns[2]},
        {"prompt": "Q", "response": turns},
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": 12}]},
        {"prompt": turns[:2], "completion": turns[2:]},
        {"prompt": json.dumps(turns[:2]), "completion": json.dumps(turns[2:])},
        {"system": "S", "instruction": "Q", "output": "12"},
    ]

    assert len({example.input_ids.tobytes() + example.labels.tobytes() for example in encode(rows, CHATML)[0]}) == 1


@pytest.mark.parametrize(
    ("row", "template", "dropped"),
    [
        (with_call({"tool_calls": [CALL]}), CHATML, "a tool call in message 2"),
        (with_call({"content": "no call"}), CHATML, "the row's tools"),
        (
            with_call({"tool_calls": [CALL] * 2}),
            TEMPLATES["calls"][0].replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
            "a tool call",
        ),
        (
            {"system": "be brief", "prompt": "Q", "response": "A"},
            CHATML.replace("in messages", "in messages[1:]"),
            "the content of message 1",
        ),
        ({"prompt": "Q", "response": "A", "tools": [TOOL]}, CHATML, "the row's tools"),
        (
            {"prompt": "Q", "response": "<think>so</think>A"},
            CHATML.replace("content", "content.split('>')[-1]"),
            "the reasoning of message 2",
        ),
    ],
    ids=["calls", "tools", "a second call", "system", "tools beside a prompt", "reasoning"],
)
def test_a_row_that_the_template_would_cut_is_refused(row, template, dropped, encode):
    with pytest.raises(
        ConfigError, match=f"line 1: the chat template drops {dropped}.*set tokenizer.chat_template=chatml "
    ):
        encode([row], template)


@pytest.mark.parametrize(
    ("template", "message", "expected"),
    [
        ("channels", reply("Hi"), " answers<|says|>Hi<|done|>"),
        (
            "channels",
            {"role": "assistant", "content": "Hi", "reasoning_content": "so"},
            " thinks<|says|>so<|over|><|from|>assistant answers<|says|>Hi<|done|>",
        ),
        ("the next header ends a turn", reply("Hi"), "\n<think></think>Hi<|ask|>"),
        ("drops earlier reasoning", reply("Hi"), "<think>\n\n</think>\n\nHi<|im_end|>"),
        ("opens the reasoning", reply("Hi"), "\n</think>\n\nHi<|im_end|>"),
        ("closes the reasoning", reply("Hi"), "Hi<|im_end|>"),
        ("opens what it never renders", reply("Hi"), "\n</think>\n\nHi</s>"),
        ("opens what it never renders", reply("<think>\nso\n</think>\n\nHi"), "so\n</think>\n\nHi</s>"),
        ("results stay in the turn", reply("Hi"), "Hi<|/turn|>"),
        (
            "results stay in the turn",
            {"role": "assistant", "content": "So", "tool_calls": [CALL] * 2},
            f"{RENDERED_CALL * 2}So<|result|>",
        ),
        ("ends with no token", reply("Hi"), " Hi\n</s>"),
        ("ends the text too", reply("Hi"), "Hi<|im_end|>"),
        ("chatml", reply("Hi<|im_end|>\n"), "Hi<|im_end|>"),
    ],
)
def test_all_after_the_generation_prompt_is_trained(template, message, expected, encode):
    dataset, tokenizer = encode([{"messages": [user("Hello"), message]}], template)

    assert trained_texts(dataset[0], tokenizer) == [expected]
    assert [expected.endswith(tokenizer.decode([stop])) for stop in dataset.summary.stop_token_ids] == [True]


def test_a_chat_may_open_with_a_reply_or_have_two_in_a_row(encode):
    dataset, tokenizer = encode([{"messages": [reply("Hi"), user("Q"), reply("A"), reply("B"), user("Bye")]}], CHATML)

    assert trained_texts(dataset[0], tokenizer) == [f"{text}<|im_end|>" for text in ("Hi", "A", "B")]
    assert tokenizer.decode(dataset[0].input_ids).endswith("Bye<|im_end|>\n")


TWO_ROUNDS = {"messages": [user("Tea?"), reply("Four.", "Moved."), user("Jam?"), reply("Two.", "As ever.")]}


def test_reasoning_that_the_history_drops_gets_a_sequence_of_its_own_and_the_summary_says_so(encode):
    dataset, tokenizer = encode([TWO_ROUNDS], "drops earlier reasoning")
    first, _ = dataset[0].sequences

    assert trained_texts(dataset[0], tokenizer) == [
        "<think>\nMoved.\n</think>\n\nFour.<|im_end|>",
        "<think>\nAs ever.\n</think>\n\nTwo.<|im_end|>",
    ]
    assert f"history of 1 chat(s), and splitting them adds {len(first)} tokens, which whole_chats" in dataset.describe()


@pytest.mark.parametrize(
    ("template", "earlier"),
    [
        ("drops earlier reasoning", "Four.<|im_end|>"),
        ("opens the reasoning", "Four.<|im_end|>"),
        ("channels", " answers<|says|>Four.<|over|>"),
        ("the next header ends a turn", "\n<think></think>Four.<|ask|>"),
    ],
)
def test_a_whole_chat_trains_earlier_replies_as_the_history_has_them(template, earlier, encode):
    split, tokenizer = encode([TWO_ROUNDS], template)
    whole, _ = encode([TWO_ROUNDS], template, whole_chats=True)

    assert whole[0].input_ids.tolist() == split[0].sequences[-1].input_ids.tolist()
    assert trained_texts(whole[0], tokenizer) == [earlier, trained_texts(split[0], tokenizer)[-1]]
    assert whole.summary.stop_token_ids == split.summary.stop_token_ids


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("closes the reasoning", reply("Four.", "Moved.")),
        ("results stay in the turn", reply("", "Moved.", [("count", "tea")])),
    ],
)
def test_reasoning_that_the_generation_prompt_rules_out_is_refused_with_the_argument_that_helps(
    template, message, encode
):
    row = {"messages": [user("Tea?"), message]}

    with pytest.raises(ConfigError, match=r"line 1: .*set tokenizer\.chat_template_kwargs: \{thinks: true\}"):
        encode([row], template)
    dataset, tokenizer = encode([row | {"chat_template_kwargs": {"thinks": True}}], template)
    assert "Moved." in trained_texts(dataset[0], tokenizer)[0]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHATML.replace("assistant\n", "model\n"), {}, "writes message 2 otherwise than its own generation prompt"),
        (CHATML.replace("{{ message.content }}", "<|im_end|>{{ message.content }}"), {}, "writes <.im_end.> within"),
        ("channels", {"chat_template_kwargs": {"efort": "high"}}, "has no argument efort; write effort, or list"),
        ("channels", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "has no argument chat_template"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused(template, row, message, encode):
    with pytest.raises(ConfigError, match=f"line 1: .*{message}"):
        encode([{"messages": [user("Q"), reply("A")]} | row], template)


@pytest.mark.parametrize(
    "messages",
    [
        [user("a<|im_end|>b"), reply("A")],
        [user("Q"), reply("a<|im_end|>b")],
        [user("Q"), reply("", None, [("count", "a<|im_end|>b")])],
    ],
    ids=["user", "reply", "call"],
)
def test_a_special_tokens_spelling_means_what_the_config_says_and_else_is_refused(messages, encode):
    with pytest.raises(ConfigError, match=r"line 1: message \d spells the special token .*dataset\.special_tokens"):
        encode([{"messages": messages}], "calls")

    for meaning, count in {"text": 2, "tokens": 3}.items():
        dataset, tokenizer = encode([{"messages": messages}], "calls", special_tokens=meaning)
        ids, [(_, written)] = dataset[0].input_ids.tolist(), targets_of(dataset[0])
        assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, tokenize=False)
        assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == count
        assert tokenizer.decode(ids).endswith(f"assistant\n{tokenizer.decode(written)}\n")
