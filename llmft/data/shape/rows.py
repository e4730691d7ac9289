"""The shapes of a row, each from the fields that make it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmft.batches.sample import IGNORED
from llmft.data.read.values import RowError, as_structure, as_text, shown
from llmft.data.shape.messages import (
    Message,
    out_of_cell,
    parse_messages,
    parse_tools,
    reply_out_of_cell,
    spells_an_open_chat,
    spells_messages,
)

ANSWERS = ("response", "completion", "output")


@dataclass(frozen=True)
class _Row:
    unused: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    """The record's keys that have no part in it."""


@dataclass(frozen=True)
class TextRow(_Row):
    text: str
    pair: str = ""
    """A second text, for a classifier."""


@dataclass(frozen=True)
class ChatRow(_Row):
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    """Its own for the chat template."""


@dataclass(frozen=True)
class PromptRow(_Row):
    prompt: str
    response: str
    system: str = ""

    def as_chat(self) -> ChatRow:
        opening = [{"role": "system", "content": self.system}] * bool(self.system)
        return ChatRow([*opening, *_exchange(self.prompt, self.response)])


@dataclass(frozen=True)
class TokenRow(_Row):
    input_ids: list[int]
    labels: list[int]
    """The very same list, if the row has none."""
    is_document: bool = False
    """Whether it may be split, as text is."""


Row = TextRow | PromptRow | ChatRow | TokenRow
Fields = dict[str, Any]
"""A shape takes out those that it uses."""


@dataclass(frozen=True)
class Shape:
    required: set[str]
    optional: set[str]
    parse: Callable[[Fields], Row]


def _text(fields: Fields, name: str) -> str:
    return as_text(fields.pop(name, ""), name)


def _structure(fields: Fields, name: str) -> Any:
    """A table's empty cell is none."""
    return as_structure(fields.pop(name, None) or None, name)


def _exchange(prompt: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def _answer(fields: Fields, name: str) -> list[Message]:
    """Text, one message or several."""
    if isinstance(value := fields[name], dict | list):
        return parse_messages([fields.pop(name)] if isinstance(value, dict) else fields.pop(name), name)
    return [{"role": "assistant", "content": _text(fields, name)}]


def _answer_to(context: list[Message], fields: Fields, name: str) -> list[Message]:
    """Without the context, if it is the whole chat."""
    fields[name] = out_of_cell(fields[name], name)
    answer = _answer(fields, name)
    if len(answer) > len(context) and answer[: len(context)] == context:
        return answer[len(context) :]
    if context and context[-1]["role"] == "user" and context[-1] in answer and answer[0]["role"] != "assistant":
        raise RowError("the answer repeats a part of the prompt; start it with the whole prompt, or with the reply.")
    return answer


def _history(fields: Fields) -> list[Message]:
    rounds = _structure(fields, "history") or []
    if isinstance(rounds, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in rounds):
        return [message for pair in rounds for message in _exchange(*(as_text(text, "history") for text in pair))]
    if isinstance(rounds, list) and all(isinstance(turn, dict) for turn in rounds):
        return parse_messages(rounds, "history")
    raise RowError(
        'history is no list of rounds; write [["a prompt", "its answer"], ...], or list it in ignore_columns.'
    )


def _prompt(fields: Fields, prompt: str, answer_key: str) -> PromptRow | ChatRow:
    answer, asked = _answer(fields, answer_key), {"role": "user", "content": prompt}
    if answer and answer[0]["role"] != "assistant":
        # Preference data often has the whole chat there.
        if not any(message["content"].strip() == prompt.strip() for message in answer):
            raise RowError(
                "the answer is a chat that lacks the prompt; name it alone, with columns: {messages: KEY}, or for a "
                "pair list the prompt in dataset.ignore_columns."
            )
        return _chat(fields, _history(fields) + answer)
    chat = _chat(fields, [*_history(fields), asked, *answer])
    if len(answer) == 1:
        system = chat.messages[0]["content"] if chat.messages[0]["role"] == "system" else ""
        if (plain := PromptRow(prompt, answer[0]["content"], system)).as_chat() == chat:
            return plain
    return chat


def _instruction(fields: Fields, answer_key: str) -> PromptRow | ChatRow:
    parts = (_text(fields, name) for name in ("instruction", "input", "context"))
    return _prompt(fields, "\n\n".join(filter(None, parts)), answer_key)


def _pair(fields: Fields, answer_key: str) -> PromptRow | ChatRow:
    answer = fields[answer_key]
    if isinstance(answer, list | dict) or spells_messages(answer) or spells_an_open_chat(fields["prompt"]):
        fields["prompt"] = out_of_cell(fields["prompt"], "prompt")
    if not isinstance(fields["prompt"], list):
        fields[answer_key] = reply_out_of_cell(answer, fields["prompt"], answer_key)
        return _prompt(fields, _text(fields, "prompt"), answer_key)
    context = parse_messages(fields.pop("prompt"), "prompt")
    # Only the answer is trained.
    return _chat(fields, [message | {"weight": 0} for message in context] + _answer_to(context, fields, answer_key))


def _conversation(fields: Fields, name: str) -> ChatRow:
    messages = parse_messages(fields.pop(name), name)
    if (
        messages
        and messages[-1]["role"] != "assistant"
        and (keys := [key for key in ANSWERS if fields.get(key, "") != ""])
    ):
        messages += _answer_to(messages, fields, keys[0])
    return _chat(fields, messages)


def _chat(fields: Fields, messages: list[Message]) -> ChatRow:
    if not any(message["role"] == "system" for message in messages) and (system := _text(fields, "system")):
        messages = [{"role": "system", "content": system}, *messages]
    tools = parse_tools(fields.pop("tools", None) or fields.pop("functions", None))
    if not isinstance(arguments := _structure(fields, "chat_template_kwargs") or {}, Mapping):
        raise RowError(f'chat_template_kwargs is {shown(arguments)}; write an object, such as {{"name": true}}.')
    return ChatRow(messages, tools, {name: value for name, value in arguments.items() if value is not None})


def _tokens(fields: Fields) -> TokenRow:
    input_ids = as_structure(fields.pop("input_ids"), "input_ids")
    labels = as_structure(fields.pop("labels"), "labels") if "labels" in fields else input_ids
    for name, values, allowed in (("input_ids", input_ids, 0), ("labels", labels, IGNORED)):
        if not isinstance(values, list) or not all(
            type(id_) is int and (0 <= id_ < 2**31 or id_ == allowed) for id_ in values
        ):
            raise RowError(
                f"{name} is not a list of token ids; use whole numbers from 0, and {IGNORED} only in labels."
            )
    mask = as_structure(fields.pop("attention_mask", []), "attention_mask")
    if not isinstance(mask, list) or not all(mask):
        raise RowError("attention_mask marks padding; leave the padding out of input_ids and labels.")
    return TokenRow(input_ids, labels)


_OF_ANY_CHAT = {"system", "tools"}
# In order of precedence: many datasets carry a rendered `text` beside the fields that say what to train on.
SHAPES = [
    Shape({"input_ids"}, {"labels"}, _tokens),
    *(
        Shape({name}, {*_OF_ANY_CHAT, *ANSWERS}, functools.partial(_conversation, name=name))
        for name in ("messages", "conversations")
    ),
    *(
        Shape({"prompt", name}, {*_OF_ANY_CHAT, "history"}, functools.partial(_pair, answer_key=name))
        for name in ("response", "completion")
    ),
    *(
        Shape(
            {"instruction", name},
            {*_OF_ANY_CHAT, "history", "input", "context"},
            functools.partial(_instruction, answer_key=name),
        )
        for name in ("output", "response")
    ),
    Shape({"text"}, set(), lambda fields: TextRow(_text(fields, "text"))),
]
KEYS = frozenset(name for shape in SHAPES for name in shape.required | shape.optional)
