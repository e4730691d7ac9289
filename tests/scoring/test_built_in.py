"""The built-in scorers, and the messages that they are given."""

import datetime

import pytest

from llmft.data.tokenize.chat.reading_back import ReplyReader
from llmft.data.tokenize.chat.replies import Replies
from llmft.data.tokenize.text.positions import TextTokenizer
from llmft.scoring.built_in import BUILT_IN, valid_json
from tests.support.templates import TEMPLATES, tokenizer_for

CALL = {"name": "weather", "arguments": {"city": "007", "days": 3, "at": [1, {"a": "b, c: d"}], "hot": True}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}}
]


def calling(*functions, content=""):
    return {
        "role": "assistant",
        "content": content,
        "tool_calls": [{"type": "function", "function": each} for each in functions],
    }


@pytest.mark.parametrize(
    ("scorer", "answer", "response", "score"),
    [
        ("exact_match", " Lima\n", "Lima", 1),
        ("exact_match", "lima", "Lima", 0),
        ("exact_match", "<think>Quito?</think>Lima", "Lima", 1),
        ("exact_match", [{"role": "assistant", "content": "7"}], 7, 1),
        ("exact_match", "Lima", None, None),
        ("exact_match", '{"city": "Zürich"}', {"city": "Zürich"}, 1),
        ("exact_match", "2020-01-02", datetime.date(2020, 1, 2), 1),
        ("exact_match", "Hi", {"from": "gpt", "value": "Hi"}, 1),
        ("exact_match", "Hi", [{"role": "assistant", "content": [{"type": "text", "text": "Hi"}]}], 1),
        ("exact_match", '{"from": "EUR", "value": 5}', {"from": "EUR", "value": 5}, 1),
        ("exact_match", [calling({"name": "b", "arguments": {}})], calling(CALL), None),
        ("exact_match", '{"from": "user", "value": 5}', {"from": "user", "value": 5}, 1),
        ("exact_match", '{"role": "CEO"}', {"role": "CEO"}, 1),
        ("exact_match", "4", 4.0, 1),
        ("exact_match", "4.0", 4.0, 1),
        ("exact_match", "4", 4.5, 0),
        ("contains", "It is 4.", 4.0, 1),
        ("contains", "It is 14 or 4.5", 4.0, 0),
        ("contains", "<think>Lima, or", "Lima", 0),
        ("contains", "It is Lima.", "Lima", 1),
        ("contains", "<think>Lima?</think>Quito", "Lima", 0),
        ("final_number", "So 2 + 3 makes $1,250.00.", "4 * 5\n#### 1250", 1),
        ("final_number", "It is -3", 3, 0),
        ("final_number", "pages 2-3", 3, 1),
        ("final_number", "10%\u201320%", 20, 1),
        ("final_number", "1,2,3", "3", 1),
        ("final_number", "about 1/2", ".5", 1),
        ("final_number", "0.1", 0.1, 1),
        ("final_number", r"\boxed{\frac{1}{2}}", r"\frac{3}{2}", 0),
        ("final_number", r"\boxed{-\dfrac{1}{2}}", r"\frac{-2}4", 1),
        ("final_number", r"\boxed{-\$1{,}250}", r"-1,\!250", 1),
        ("final_number", r"70\,000", 70000, 1),
        ("final_number", "1/2,500", "1/2500.0", 1),
        ("final_number", "1/0.0", 0, 1),
        ("final_number", "1e-5", 0.00001, 1),
        ("final_number", "答案是-5", -5, 1),
        ("final_number", "5", float("nan"), None),
        ("final_number", "9" * 5000, "9", 0),
        ("final_number", "none", "5", 0),
        ("final_number", "5", "none", None),
        ("tool_call", [calling(CALL, {"name": "b", "arguments": {}})], calling({"name": "b"}, CALL), 1),
        ("tool_call", [calling(CALL, CALL)], [CALL], 0),
        ("tool_call", [calling({"name": "b", "arguments": {"a": 1}})], '{"name": "b", "arguments": "{\\"a\\": 1}"}', 1),
        ("tool_call", [calling(CALL)], "No tool is needed.", 0),
        ("tool_call", [{"role": "assistant", "content": "Hello"}], "No tool is needed.", 1),
    ],
)
def test_a_scorer_compares_the_answer_with_the_response(scorer, answer, response, score):
    assert BUILT_IN[scorer]([answer], [response]) == [score]


def test_valid_json_is_strict():
    assert valid_json(['{"a": [1]} ', "{'a': 1}", "NaN", "", "[" * 10**5]) == [1, 0, 0, 0, 0]


def _with_calls(call):
    return TEMPLATES["calls"][0].replace(
        "{{ call.function | tojson }}", call.replace("EACH", "for key, value in call.function.arguments.items()")
    )


SYNTAXES = {
    name: TEMPLATES[name][0]
    for name in ("llmft's own", "arguments as text", "opens the reasoning", "the next header ends a turn")
}
SYNTAXES["markup"] = _with_calls(
    "<function={{ call.function.name }}>\n{% EACH %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>"
)
SYNTAXES["own quotes"] = _with_calls(
    "call:{{ call.function.name }}{{ '{' }}{% EACH %}{{ key }}:{{ value | tojson | replace('\"', '<|q|>') }}"
    "{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
)


def read_back(template, message):
    text = TextTokenizer(tokenizer_for(template))
    replies = Replies(text, {}, has_tools=True)
    written = replies.attempt([{"role": "user", "content": "hello"}, message], TOOLS).text
    return ReplyReader(text, [replies.ending(message).token], has_tools=True).message(text.ids(written), TOOLS)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_calls_are_read_back_as_their_template_writes_them(syntax):
    message = calling(CALL, {"name": "clock.now", "arguments": {}}, content="Let me see.")
    found = read_back(SYNTAXES[syntax], message)

    assert found["tool_calls"] == message["tool_calls"]
    assert found["content"].rpartition("</think>")[2].strip() == "Let me see."
    assert "tool_calls" not in read_back(SYNTAXES[syntax], {"role": "assistant", "content": "I call: {nobody}"})


@pytest.mark.parametrize(
    ("syntax", "usual", "other"),
    [
        ("llmft's own", '"name": "f", "arguments": {"a b": null}', '"arguments": {"a b": null}, "name": "f"'),
        ("own quotes", "a b:null", "a b:None"),
    ],
)
def test_a_call_is_read_in_its_other_spellings_too(syntax, usual, other):
    message, text = calling({"name": "f", "arguments": {"a b": None}}), TextTokenizer(tokenizer_for(SYNTAXES[syntax]))
    written = Replies(text, {}, has_tools=True).attempt([{"role": "user", "content": "hello"}, message], TOOLS).text

    assert usual in written
    found = ReplyReader(text, (), has_tools=True).message(text.ids(written.replace(usual, other)), TOOLS)
    assert found["tool_calls"] == message["tool_calls"]


def test_reasoning_that_only_special_tokens_mark_is_kept_apart():
    message = {"role": "assistant", "reasoning_content": "Is it 4?", "content": "5"}

    assert read_back(TEMPLATES["channels"][0], message) == message
    assert read_back(TEMPLATES["channels"][0], {"role": "assistant", "content": "5"})["content"] == "5"
    assert read_back(TEMPLATES["channels"][0], calling(CALL) | {"thinking": "Ask."})["reasoning_content"] == "Ask."


def test_reasoning_that_the_prompt_has_opened_is_no_answer_until_it_ends():
    text = TextTokenizer(tokenizer_for(TEMPLATES["opens the reasoning"][0]))
    answers = [ReplyReader(text, ()).text(text.ids(each)) for each in ("maybe 18", "maybe 7</think>18")]

    assert BUILT_IN["final_number"](answers, [18, 18]) == [0, 1]
