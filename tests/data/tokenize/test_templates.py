"""Under every kind of template, the targets are what the model must write after the generation prompt."""

import random

import pytest

from llmft import ConfigError
from llmft.data.tokenize.chat import splitting
from llmft.data.tokenize.chat.template import Template
from tests.support.chats import (
    TOOLS,
    assert_holds_the_definition,
    encoder,
    random_chat,
    reply,
    results,
    targets_of,
    user,
)
from tests.support.reproducing import CHATS, as_accepted, reproduce
from tests.support.templates import STYLES, TEMPLATES, tokenizer_for


def accepted_rows(template, encode, count, rounds):
    rng = random.Random(0)
    chats = [random_chat(rng, template, rng.choice(rounds)) for _ in range(count)]
    rows = [as_accepted(chat, encode) for chat in chats]
    for chat, row in zip(chats, rows, strict=True):
        may_be_too_rich = any(message.keys() & {"tool_calls", "reasoning"} for message in chat)
        assert isinstance(row, dict) or (may_be_too_rich and row.startswith("the chat template drops"))
    return [row for row in rows if isinstance(row, dict)]


@pytest.mark.sweep(quick="llmft's own-bytes")
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", TEMPLATES)
def test_generated_chats_hold_the_definition(name, style):
    template, after_a_reply, after_a_call = TEMPLATES[name]
    encode = encoder(tokenizer := tokenizer_for(template, style))
    rows = accepted_rows(template, encode, 30, rounds=[1, 2, 3])

    assert len(rows) > 8
    for row in rows:
        trained = [message for message in row["messages"] if message["role"] == "assistant" and "weight" not in message]
        expected = [after_a_call if "tool_calls" in message else after_a_reply for message in trained]
        assert assert_holds_the_definition(tokenizer, encode, row) == expected


def content(example):
    return example and (example.input_ids.tolist(), example.labels.tolist())


@pytest.mark.sweep
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_way_for_long_chats_gives_what_each_replys_own_prompt_does(name, monkeypatch):
    tokenizer = tokenizer_for(TEMPLATES[name][0], "bytes")
    encode, encode_whole = encoder(tokenizer), encoder(tokenizer, whole_chats=True)
    monkeypatch.setattr(splitting, "_FEW_REPLIES", 999)
    rows = accepted_rows(TEMPLATES[name][0], encode, 12, rounds=[2, 6])
    expected = [encode(row)[0] for row in rows]
    monkeypatch.setattr(splitting, "_FEW_REPLIES", 0)

    assert [content(encode(row)[0]) for row in rows] == list(map(content, expected))
    for row, example in zip(rows, expected, strict=True):
        whole, _ = encode_whole(row)
        if example:
            assert whole.input_ids.tolist() == example.sequences[-1].input_ids.tolist()
            assert len(example.sequences) > 1 or content(whole) == content(example)


def rounds(count, has_calls=False):
    call = reply(calls=[("count", "tea")])
    middle = [call, *results(call, "9")] * has_calls
    messages = [each for number in range(count) for each in (user(f"Q{number}"), *middle, reply(f"A{number}"))]
    return {"messages": messages} | ({"tools": TOOLS} if has_calls else {})


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "has_calls", "settings"),
    [
        ("chatml", False, {}),
        ("llmft's own", True, {}),
        ("the next header ends a turn", True, {}),
        ("drops earlier reasoning", True, {"whole_chats": True}),
        ("drops earlier reasoning", False, {"max_seq_len": 200}),
    ],
)
def test_the_work_grows_with_the_turns_and_no_faster(name, has_calls, settings):
    tokenizer, sizes = tokenizer_for(TEMPLATES[name][0]), []
    render = tokenizer.apply_chat_template
    tokenizer.apply_chat_template = lambda messages, **more: sizes.append(len(messages)) or render(messages, **more)

    def rendered_messages(count):
        sizes.clear()
        example, _ = encoder(tokenizer, **settings)(rounds(count, has_calls))
        assert "max_seq_len" in settings or len(list(targets_of(example))) == count * (1 + has_calls)
        return sum(sizes)

    assert rendered_messages(160) < 4.2 * rendered_messages(40)


@pytest.mark.parametrize("overlong", ["truncate", "drop", "error"])
def test_max_seq_len_holds_for_each_sequence_of_a_chat(overlong):
    tokenizer = tokenizer_for(TEMPLATES["drops earlier reasoning"][0])
    whole, _ = encoder(tokenizer)(rounds(5))
    limit = len(whole.sequences[2]) - 1
    encode = encoder(tokenizer, limit, overlong=overlong)

    assert len(encode(rounds(2))[0]) > limit
    if overlong == "error":
        with pytest.raises(ConfigError, match=f"{whole.longest} tokens exceed"):
            encode(rounds(5))
    else:
        example, account = encode(rounds(5))
        kept = [sequence.input_ids[:limit].tolist() for sequence in whole.sequences[:3]]
        assert (example and [each.input_ids.tolist() for each in example.sequences]) == (kept if account.kept else None)
        assert account.kept == account.truncated == (overlong == "truncate")


@pytest.mark.sweep(ci="channels")
@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("the next header ends a turn", []),
        pytest.param("llmft's own", [], marks=pytest.mark.sweep),
        pytest.param("opens the reasoning", [], marks=pytest.mark.sweep),
        pytest.param("channels", ["two calls"], marks=pytest.mark.sweep),
        pytest.param("results stay in the turn", ["reasoning"], marks=pytest.mark.sweep),
    ],
)
def test_a_fitted_model_writes_each_reply_from_the_generation_prompt_and_stops(name, refused, tmp_path):
    outcomes = reproduce(TEMPLATES[name][0], tmp_path)

    assert [chat for chat in CHATS if isinstance(outcomes[chat], str)] == refused
    assert [text for chat in CHATS.keys() - refused for text, is_right in outcomes[chat] if not is_right] == []


def test_a_tokenizer_with_a_rendering_of_its_own_is_not_bypassed():
    tokenizer = tokenizer_for(TEMPLATES["chatml"][0])
    chat, own = [{"role": "user", "content": "hello"}], type(tokenizer)
    assert Template(tokenizer).render(chat) == tokenizer.apply_chat_template(chat, tokenize=False)

    def renamed(self, *arguments, **options):
        return own.apply_chat_template(self, *arguments, **options).replace("hello", "hi")

    tokenizer.__class__ = type("Own", (own,), {"apply_chat_template": renamed})

    assert Template(tokenizer).render(chat) == "<|im_start|>user\nhi<|im_end|>\n"
