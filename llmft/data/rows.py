"""Records to rows: recognises a record's shape from its keys, and checks its values."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmft.data.example import IGNORED
from llmft.errors import listed

ROLES = ("system", "user", "assistant", "tool", "developer")
# Keys that are ignored on their own would silently change what is trained on.
_NOT_YET = {
    "conversations": "ShareGPT rows",
    "tools": "tools",
    "tool_calls": "tool calls",
    "function_call": "tool calls",
}


class RowError(Exception):
    """A row is wrong. The message gives the cause and the fix; the reader adds the place."""


@dataclass(frozen=True)
class TextRow:
    text: str


@dataclass(frozen=True)
class PromptRow:
    prompt: str
    response: str


@dataclass(frozen=True)
class ChatRow:
    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class TokenRow:
    input_ids: list[int]
    labels: list[int]


Row = TextRow | PromptRow | ChatRow | TokenRow


def parse_row(record: Mapping[str, Any], columns: Mapping[Any, str]) -> Row:
    """`columns` maps our key names to the record's. A shape that it names wins over any other in the record."""
    for ours, theirs in columns.items():
        if theirs not in record:
            raise RowError(
                f'columns.{ours} names "{theirs}", but the keys are {listed(record, "and")}; mend the name or the row.'
            )
    shapes = [(keys, parse) for keys, parse in _SHAPES if columns.keys() <= keys]
    if not shapes:
        raise RowError(
            f"columns maps {listed(columns, 'and')}, which belong to no one shape, so one would be left out; "
            "use prompt and response, or instruction, input and output."
        )
    fields = {name: value for name, value in record.items() if name not in columns.values()}
    fields |= {ours: record[theirs] for ours, theirs in columns.items()}
    present = {name: value for name, value in fields.items() if value is not None}
    if not columns and "messages" not in present:
        _refuse_unsupported(present, "conversations")
    for keys, parse in shapes:
        required = keys - _OPTIONAL
        if required <= present.keys():
            return parse(present)
        # Files that mix shapes fill the other shapes' keys with null, but never half of one.
        if required <= fields.keys() and not required.isdisjoint(present):
            break
    if empty := [name for keys, _ in _SHAPES for name in sorted(keys - _OPTIONAL) if fields.get(name, "") is None]:
        raise RowError(f"{empty[0]} is null; give it a value or remove the row.")
    first, second = [*(json.dumps(name, ensure_ascii=False) for name in record), "A", "B"][:2]
    raise RowError(
        f"the keys ({listed(record, 'and')}) match no known shape: text, prompt with response, messages or input_ids. "
        f"Map them in the dataset's section, such as columns: {{prompt: {first}, response: {second}}}"
    )


def _refuse_unsupported(fields: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise RowError(
                f'{_NOT_YET[name]} ("{name}") are not supported yet; use plain messages with role and content.'
            )


def _text(fields: Mapping[str, Any], name: str) -> str:
    value = fields.get(name)
    if not isinstance(value, str):
        raise RowError(f"{name} is {json.dumps(value, default=str)[:40]}, not text; write it as a JSON string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RowError(f"{name} holds half of a \\u surrogate pair, which is no character; remove it.") from None
    return value


def _instruction(fields: Mapping[str, Any]) -> PromptRow:
    parts = [_text(fields, name) for name in ("instruction", "input") if name in fields]
    return PromptRow("\n\n".join(filter(None, parts)), _text(fields, "output"))


def _chat(fields: Mapping[str, Any]) -> ChatRow:
    _refuse_unsupported(fields, "tools")
    messages = fields["messages"]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RowError('messages is not a list of objects; write [{"role": "user", "content": "..."}, ...].')
    for message in messages:
        _refuse_unsupported(message, "tool_calls", "function_call")
        if (role := message.get("role")) not in ROLES:
            raise RowError(f"role {json.dumps(role, default=str)} is unknown; use {listed(ROLES)}.")
        if message.get("weight") not in (None, 0, 1):
            raise RowError(f"weight {message['weight']!r} is not valid; use 0 to leave a turn untrained, or 1.")
        _text(message, "content")
    return ChatRow(messages)


def _tokens(fields: Mapping[str, Any]) -> TokenRow:
    input_ids, labels = fields["input_ids"], fields.get("labels", fields["input_ids"])
    for name, values, allowed in (("input_ids", input_ids, 0), ("labels", labels, IGNORED)):
        if not isinstance(values, list) or not all(
            type(id_) is int and (0 <= id_ < 2**31 or id_ == allowed) for id_ in values
        ):
            raise RowError(
                f"{name} is not a list of token ids; use whole numbers from 0, and {IGNORED} only in labels."
            )
    if len(labels) != len(input_ids):
        raise RowError(
            f"there are {len(labels)} labels for {len(input_ids)} input_ids; give one label a token, unshifted."
        )
    mask = fields.get("attention_mask", [])
    if not isinstance(mask, list) or not all(mask):
        raise RowError("attention_mask marks padding; leave the padding out of input_ids and labels.")
    return TokenRow(input_ids, labels)


_OPTIONAL = {"labels", "input"}
# In order of precedence: many datasets carry a rendered `text` beside the fields that say what to train on.
_SHAPES: list[tuple[set[str], Callable[[Mapping[str, Any]], Row]]] = [
    ({"input_ids", "labels"}, _tokens),
    ({"messages"}, _chat),
    ({"prompt", "response"}, lambda fields: PromptRow(_text(fields, "prompt"), _text(fields, "response"))),
    ({"prompt", "completion"}, lambda fields: PromptRow(_text(fields, "prompt"), _text(fields, "completion"))),
    ({"instruction", "input", "output"}, _instruction),
    ({"text"}, lambda fields: TextRow(_text(fields, "text"))),
]
