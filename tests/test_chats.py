"""Chats in every spelling, through every style of template."""

import json
import random

import pytest

from llmft import ConfigError
from llmft.config.schema import DatasetConfig
from llmft.data.load import load_dataset
from tests.support.jobs import write_rows
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.templates import (
    ALWAYS_OPENS_REASONING,
    ARGUMENTS_AS_TEXT,
    CALLS_WITH_THEIR_OWN_STOP,
    LAST_TURN_ENDS_OTHERWISE,
    NULL_BESIDE_CALLS,
    RESULTS_NEED_THEIR_CALL,
    SPECIAL_TOKENS,
    TEMPLATES,
)

# Words that are also in the templates, or that merge with what stands beside them.
WORDS = ["hello", "assistant", "user", "model", "ab", "a", "b", "é", "[INST]", "###", "{", '"', "\n", "\n\n", " "]
TOOL = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo", "days": 1, "unit": None}}
RENDERED_CALL = f"<call>{json.dumps(CALL)}</call>"


@pytest.fixture
def encode(tmp_path):
    def encode(rows, template, style="byte_level"):
        tokenizer = tiny_tokenizer(style, chat_template=template)
        tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
        config = DatasetConfig(path=write_rows(tmp_path / "rows.jsonl", rows))
        return load_dataset(config, "dataset", tokenizer, max_seq_len=2048, vocab_size=400), tokenizer

    return encode


def trained_texts(example, tokenizer):
    runs = " ".join(map(str, example.labels)).split("-100")
    return [tokenizer.decode([int(id_) for id_ in run.split()]).strip() for run in runs if run.strip()]


def random_chat(rng):
    roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 3)
    messages = [
        {
            "role": role,
            "content": "".join(rng.choices(WORDS, k=rng.randint(0, 6)))
            + rng.choice("ab.")
            + rng.choice(["", " ", "\n"]),
        }
        for role in roles
    ]
    for message in messages:
        if message["role"] == "assistant" and rng.random() < 0.3:
            message["content"] = f"<think>{rng.choice(WORDS)}</think>{message['content']}"
    return messages


@pytest.mark.parametrize("style", ["byte_level", "prefix_space"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_trained_tokens_are_the_replies_and_their_stop_tokens(name, style, encode):
    (template, stop), rng = TEMPLATES[name], random.Random(0)
    chats = [random_chat(rng) for _ in range(60)]
    dataset, tokenizer = encode([{"messages": chat} for chat in chats], template, style)

    for chat, example in zip(chats, dataset.examples, strict=True):
        replies = [message["content"] for message in chat if message["role"] == "assistant"]
        if name == "strips earlier reasoning":
            replies[:-1] = [reply.rpartition("</think>")[2] for reply in replies[:-1]]
        replies = [reply.strip() if name == "trims" else reply.lstrip() for reply in replies]
        assert trained_texts(example, tokenizer) == [reply + stop for reply in replies]
        assert example.input_ids.tolist() == tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
    assert dataset.account.stop_token_ids == {tokenizer.convert_tokens_to_ids(stop)}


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
    dataset, tokenizer = encode(rows, TEMPLATES["tools"][0])
    expected = tokenizer.apply_chat_template(plain["messages"], tools=plain["tools"], return_dict=True)["input_ids"]

    for example in dataset.examples:
        assert example.input_ids.tolist() == expected
        assert trained_texts(example, tokenizer) == [f"{RENDERED_CALL}<|im_end|>", "A<|im_end|>"]
    assert not dataset.account.findings.rows


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CALLS_WITH_THEIR_OWN_STOP, [f"So{RENDERED_CALL}<|eom_id|>", "A<|eot_id|>"]),
        (ARGUMENTS_AS_TEXT, [f"So<call>weather {json.dumps(CALL['arguments'])}</call><|im_end|>", "A<|im_end|>"]),
        (RESULTS_NEED_THEIR_CALL, [f"So{RENDERED_CALL}<|im_end|>", "A<|im_end|>"]),
    ],
    ids=["own stop token", "arguments as text", "results need their call"],
)
def test_other_ways_of_rendering_a_call(template, expected, encode):
    dataset, tokenizer = encode([with_call({"content": "So", "tool_calls": [CALL]})], template)

    assert trained_texts(dataset[0], tokenizer) == expected
    assert len(dataset.account.stop_token_ids) == len({text.rpartition("<")[2] for text in expected})


def test_a_template_may_want_null_beside_a_call_and_gets_a_result_as_json(encode):
    row = with_call({"tool_calls": [CALL]})
    row["messages"][2]["content"] = [{"text": "a", "likes": 3}]
    dataset, tokenizer = encode([row], NULL_BESIDE_CALLS)

    assert trained_texts(dataset[0], tokenizer)[0] == f"<call>weather {json.dumps(CALL['arguments'])}</call><|im_end|>"
    assert '[{"text": "a", "likes": 3}]' in tokenizer.decode(dataset[0].input_ids)


def test_a_call_that_changes_earlier_turns_trains_none_of_them(encode):
    template = "{{ 'busy' if messages[-1].tool_calls else 'done' }}" + TEMPLATES["tools"][0]
    row = with_call({"tool_calls": [CALL]})
    dataset, tokenizer = encode([row | {"messages": row["messages"][:2]}], template)

    assert trained_texts(dataset[0], tokenizer) == [f"{RENDERED_CALL}<|im_end|>"]


def test_only_what_ends_a_last_turn_is_a_stop_token(encode):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    dataset, tokenizer = encode([{"messages": turns * 2}], LAST_TURN_ENDS_OTHERWISE)

    assert trained_texts(dataset[0], tokenizer) == ["A<|eom_id|>", "A<|eot_id|>"]
    assert dataset.account.stop_token_ids == {tokenizer.convert_tokens_to_ids("<|eot_id|>")}


def test_reasoning_is_trained_with_its_opening(encode):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "reasoning_content": "so"}]
    dataset, tokenizer = encode([{"messages": turns}], ALWAYS_OPENS_REASONING)

    assert trained_texts(dataset[0], tokenizer) == ["<think>\nso</think>A<|im_end|>"]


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
            TEMPLATES["tools"][0].replace("in message.tool_calls", "in (message.tool_calls or [])[:1]"),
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
            "the last reply's reasoning",
        ),
    ],
    ids=["calls", "tools", "a second call", "system", "tools beside a prompt", "reasoning"],
)
def test_a_row_that_the_template_would_cut_is_refused(row, template, dropped, encode):
    with pytest.raises(ConfigError, match=f"line 1: the chat template drops {dropped}.*set tokenizer.chat_template"):
        encode([row], template)
