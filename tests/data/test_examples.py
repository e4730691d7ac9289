"""From files to examples: which tokens are trained, and what a wrong row is told."""

import json

import pytest
import transformers

from llmft import ConfigError
from llmft.config import DatasetConfig
from llmft.data.pipeline import load_dataset
from llmft.data.tokenize.samples import SampleMaker
from tests.support.jobs import write_rows
from tests.support.models import CHATML, tiny_tokenizer

CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "say hello"},
    {"role": "assistant", "content": "hello"},
    {"role": "user", "content": "hello again"},
    {"role": "assistant", "content": "assistant says é"},
]
INST = (
    "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role != 'assistant' "
    "else m.content | trim + ' </s>' }}{% endfor %}"
)


@pytest.fixture
def load(tmp_path):
    def load(rows, tokenizer=None, max_seq_len=512, **settings):
        config = DatasetConfig(**{"path": write_rows(tmp_path / "rows.jsonl", rows)} | settings)
        return load_dataset(
            SampleMaker(config, "train_loader.dataset", tokenizer, max_seq_len=max_seq_len, vocab_size=400)
        )

    return load


def marked(example, tokenizer):
    """The example's text, with each run of trained tokens in brackets."""
    text, trained = "", False
    pieces = tokenizer.convert_ids_to_tokens(example.input_ids.tolist())
    for piece, token, label in zip(pieces, example.input_ids, example.labels, strict=True):
        assert label in (token, -100)
        text += {(False, True): "⟦", (True, False): "⟧"}.get((trained, label == token), "") + piece
        trained = label == token
    return (text + "⟧" * int(trained)).translate(str.maketrans("ĠĊ▁", " \n ")).replace("Ã©", "é")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "say hello"}, "⟦<s>say hello</s>⟧"),
        ({"text": "<s>say hello</s>"}, "⟦<s>say hello</s>⟧"),
        ({"prompt": "say", "response": "hello"}, "<s>say\n⟦hello</s>⟧"),
        ({"prompt": "say:", "completion": " hello"}, "<s>say:⟦ hello</s>⟧"),
        ({"prompt": "say ", "response": "hello"}, "<s>say⟦ hello</s>⟧"),
        ({"prompt": "say", "response": ""}, "<s>say\n⟦</s>⟧"),
        ({"prompt": "say", "response": "hello", "text": "unrelated", "id": 3}, "<s>say\n⟦hello</s>⟧"),
        ({"instruction": "say", "input": "this", "output": "hello"}, "<s>say\n\nthis\n⟦hello</s>⟧"),
        ({"instruction": "say", "input": "", "output": "hello"}, "<s>say\n⟦hello</s>⟧"),
    ],
)
def test_rows_without_a_chat_template(load, row, expected):
    tokenizer = tiny_tokenizer()

    assert marked(load([row], tokenizer)[0], tokenizer) == expected


def test_no_bos_is_added_where_the_tokenizer_adds_none(load):
    tokenizer = tiny_tokenizer(adds_bos=False)

    assert marked(load([{"prompt": "say", "response": "hello"}], tokenizer)[0], tokenizer) == "say\n⟦hello</s>⟧"


def test_a_tokenizer_without_offsets_masks_the_same_way(load):
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = INST
    [example] = load([{"prompt": "say", "response": "hello"}], tokenizer)

    assert tokenizer.decode(example.input_ids[example.labels != -100]) == "hello</s>"


@pytest.mark.parametrize("style", ["byte_level", "prefix_space"])
def test_a_chat_trains_each_reply_and_its_stop_token_and_nothing_else(load, style):
    tokenizer = tiny_tokenizer(style, chat_template=CHATML)
    dataset = load([{"messages": CHAT}], tokenizer)
    text = marked(dataset[0], tokenizer)

    assert [part.partition("⟧")[0] for part in text.split("⟦")[1:]] == ["hello<|im_end|>", "assistant says é<|im_end|>"]
    assert dataset[0].input_ids.tolist() == tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    assert dataset.summary.stop_token_ids == {tokenizer.convert_tokens_to_ids("<|im_end|>")}


def test_with_a_template_a_prompt_and_its_response_are_two_turns(load):
    tokenizer = tiny_tokenizer(chat_template=INST)
    dataset = load(
        [{"q": "say", "a": " hello\n", "messages": CHAT}], tokenizer, columns={"prompt": "q", "response": "a"}
    )

    assert marked(dataset[0], tokenizer) == "[INST] say [/INST]⟦hello </s>⟧"


def test_columns_of_two_shapes_are_refused_rather_than_one_dropped(load):
    with pytest.raises(ConfigError, match="belong to no one shape"):
        load([{"a": "1", "b": "2", "c": "3"}], tiny_tokenizer(), columns={"prompt": "a", "input": "b", "response": "c"})


def test_turns_can_be_left_untrained(load):
    tokenizer = tiny_tokenizer(chat_template=CHATML)
    last_only = load([{"messages": CHAT}], tokenizer, target_responses="last")[0]
    weighted = load([{"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}], tokenizer)[0]

    assert marked(last_only, tokenizer).count("⟦") == 1
    assert marked(last_only, tokenizer).endswith("⟦assistant says é<|im_end|>⟧\n")
    assert weighted.labels.tolist() == last_only.labels.tolist()


def test_token_rows_are_taken_as_given_and_need_no_tokenizer(load):
    dataset = load([{"input_ids": [5, 6, 2]}, {"input_ids": [5, 6, 2], "labels": [-100, -100, 7]}])

    assert [(example.labels.tolist(), example.num_targets) for example in dataset] == [
        ([5, 6, 2], 2),
        ([-100, -100, 7], 1),
    ]


def test_every_row_is_accounted_for(load):
    rows = [
        {"input_ids": [1] * 4},
        {"input_ids": [1] * 12},
        {"input_ids": [1]},
        {"input_ids": [1] * 13, "labels": [-100] * 12 + [1]},
    ]

    assert load(rows, max_seq_len=8).describe() == (
        "4 rows read, 2 kept, 1 truncated, 2 dropped "
        "(1 with no target tokens, 1 with no target tokens within max_seq_len)"
    )
    assert load(rows, max_seq_len=8).lengths().tolist() == [4, 8]
    assert load(rows, max_seq_len=8, overlong="drop").summary.dropped["longer than max_seq_len"] == 2
    with pytest.raises(ConfigError, match="line 2: 12 tokens exceed max_seq_len of 8"):
        load(rows, max_seq_len=8, overlong="error")
    with pytest.raises(ConfigError, match=r"has no target tokens: 1 rows read.*raise max_seq_len"):
        load(rows[3:], max_seq_len=8)


def double(record):
    return {"input_ids": record["ids"] * 2}


def test_a_preprocessing_function_reshapes_rows(load):
    assert load([{"ids": [4, 5]}], preprocessing_fn=f"{__name__}:double")[0].input_ids.tolist() == [4, 5, 4, 5]
    with pytest.raises(ConfigError, match=r"line 1: .*double raised KeyError"):
        load([{"other": 1}], preprocessing_fn=f"{__name__}:double")


def test_a_folder_or_a_glob_is_read_in_name_order_past_boms_and_blank_lines(load, tmp_path):
    (tmp_path / "parts").mkdir()
    for number in (2, 1):
        text = f"\r\n{json.dumps({'input_ids': [number, number]})}\r\n\r\n"
        (tmp_path / "parts" / f"{number}.jsonl").write_bytes(text.encode("utf-8-sig"))

    for path in (tmp_path / "parts", tmp_path / "parts" / "*.jsonl"):
        assert [example.input_ids[0] for example in load([], path=str(path))] == [1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a', "not valid JSON"),
        (b'{"text": "\xc3\xa9 \xe9"}', "not UTF-8 here.*dataset.encoding"),
        (b'["a"]', "not a JSON object"),
        (b'{"question": "a", "answer": "b"}', "(question and answer).*columns: {prompt: KEY, response: KEY}"),
        (b'{"prompt": "a", "response": null}', "response is null"),
        (b'{"prompt": "a", "response": null, "text": "b"}', "response is null"),
        (b'{"prompt": "a", "response": true}', "response is true, not text"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"messages": [{"role": "Assitant", "content": "a"}]}', 'role "Assitant" is unknown; use system, user'),
        (b'{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "a tool call in message 1 has no name"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', 'a part of type "image"'),
        (b'{"conversations": [{"from": "gpt"}], "text": "a"}', "message 1 has no content"),
        (b'{"text": "a", "text": "b"}', 'the key "text" stands twice'),
        (b'{"text": "a", "Text": "b"}', "stands in two spellings"),
        (b'{"text": "a", "more": ' + b"[" * 70 + b"]" * 70 + b"}", "nested too deeply"),
        (b'{"text": ' + b"[" * 5000, "nested too deeply"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "no chat template"),
        (b'{"input_ids": [1, 2], "labels": [2]}', "1 labels for 2 input_ids"),
        (b'{"input_ids": [1, -100]}', "not a list of token ids"),
        (b'{"input_ids": [1, 400]}', "token id 400 is outside the model's vocabulary of 400"),
        (b'{"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0]}', "attention_mask marks padding"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_row_is_named_by_file_and_line(load, tmp_path, line, message):
    (tmp_path / "bad.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")

    with pytest.raises(ConfigError, match=f"bad.jsonl line 3: .*{message}"):
        load([], tiny_tokenizer(), path=str(tmp_path / "bad.jsonl"))


def test_a_misspelt_file_gets_the_nearest_name(load, tmp_path):
    with pytest.raises(ConfigError, match=r"train_loader.dataset.path: no data file .* did you mean .*rows.jsonl"):
        load([], path=str(tmp_path / "row.jsonl"))
