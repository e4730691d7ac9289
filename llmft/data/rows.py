"""Records to rows: recognises a record's shape from its keys, and checks its values."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from llmft.data.example import IGNORED
from llmft.data.messages import Message, parse_messages, parse_tools
from llmft.data.values import RowError, as_structure, as_text, plain_key, shown, with_plain_keys
from llmft.errors import listed

_MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content)"')


@dataclass(frozen=True)
class TextRow:
    text: str


@dataclass(frozen=True)
class PromptRow:
    prompt: str
    response: str
    system: str = ""


@dataclass(frozen=True)
class ChatRow:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class TokenRow:
    input_ids: list[int]
    labels: list[int]
    """The very same list, if the row has none."""
    is_document: bool = False
    """Whether it may be split, as text is."""


Row = TextRow | PromptRow | ChatRow | TokenRow


def parse_row(record: Mapping[str, Any], columns: Mapping[Any, str]) -> Row:
    """`columns` maps our key names to the record's. A shape that it names wins over any other in the record."""
    columns = {ours: theirs if theirs in record else plain_key(theirs) for ours, theirs in columns.items()}
    record = with_plain_keys(
        record, {*KEYS, *columns.values()} - set(map(plain_key, set(columns.values()) & record.keys()))
    )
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
    # A table has no null, and fills the other shapes' cells with nothing.
    shapes.sort(key=lambda shape: all(present.get(name) == "" for name in shape[0] - _OPTIONAL))
    for keys, parse in shapes:
        required = keys - _OPTIONAL
        if required <= present.keys():
            return parse(present)
        # Files that mix shapes fill the other shapes' keys with null, but never half of one.
        if required <= fields.keys() and not required.isdisjoint(present):
            break
    if empty := [name for keys, _ in _SHAPES for name in sorted(keys - _OPTIONAL) if fields.get(name, "") is None]:
        raise RowError(f"{empty[0]} is null; give it a value or remove the row.")
    first, second = [*map(shown, record), "A", "B"][:2]
    raise RowError(
        f"the keys ({listed(record, 'and')}) match no known shape: text, prompt with response, messages, "
        "conversations or input_ids. "
        f"Map them in the dataset's section, such as columns: {{prompt: {first}, response: {second}}}"
    )


def _text(fields: Mapping[str, Any], name: str) -> str:
    return as_text(fields.get(name, ""), name)


def _prompt(fields: Mapping[str, Any], prompt: str, answer_key: str) -> PromptRow | ChatRow:
    answer = _text(fields, answer_key)
    if parse_tools(fields.get("tools")):
        return _chat(fields, [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])
    return PromptRow(prompt, answer, _text(fields, "system"))


def _instruction(fields: Mapping[str, Any]) -> PromptRow | ChatRow:
    return _prompt(fields, "\n\n".join(filter(None, [_text(fields, "instruction"), _text(fields, "input")])), "output")


def _pair(fields: Mapping[str, Any], answer_key: str) -> PromptRow | ChatRow:
    are_in_cells = all(_MESSAGES_AS_TEXT.match(str(fields[key])) for key in ("prompt", answer_key))
    if not isinstance(fields["prompt"], list) and not are_in_cells:
        return _prompt(fields, _text(fields, "prompt"), answer_key)
    # Both are lists of messages, and only the second is trained.
    context = [message | {"weight": 0} for message in parse_messages(fields["prompt"], "prompt")]
    return _chat(fields, context + parse_messages(fields[answer_key], answer_key))


def _chat(fields: Mapping[str, Any], messages: list[Message]) -> ChatRow:
    if (system := _text(fields, "system")) and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": system}, *messages]
    return ChatRow(messages, parse_tools(fields.get("tools") or fields.get("functions")))


def _tokens(fields: Mapping[str, Any]) -> TokenRow:
    input_ids = as_structure(fields["input_ids"], "input_ids")
    labels = as_structure(fields["labels"], "labels") if "labels" in fields else input_ids
    for name, values, allowed in (("input_ids", input_ids, 0), ("labels", labels, IGNORED)):
        if not isinstance(values, list) or not all(
            type(id_) is int and (0 <= id_ < 2**31 or id_ == allowed) for id_ in values
        ):
            raise RowError(
                f"{name} is not a list of token ids; use whole numbers from 0, and {IGNORED} only in labels."
            )
    mask = as_structure(fields.get("attention_mask", []), "attention_mask")
    if not isinstance(mask, list) or not all(mask):
        raise RowError("attention_mask marks padding; leave the padding out of input_ids and labels.")
    return TokenRow(input_ids, labels)


_OPTIONAL = {"labels", "input", "system", "tools"}
# In order of precedence: many datasets carry a rendered `text` beside the fields that say what to train on.
_SHAPES: list[tuple[set[str], Callable[[Mapping[str, Any]], Row]]] = [
    ({"input_ids", "labels"}, _tokens),
    ({"messages", "system", "tools"}, lambda fields: _chat(fields, parse_messages(fields["messages"], "messages"))),
    (
        {"conversations", "system", "tools"},
        lambda fields: _chat(fields, parse_messages(fields["conversations"], "conversations")),
    ),
    ({"prompt", "response", "system"}, lambda fields: _pair(fields, "response")),
    ({"prompt", "completion", "system"}, lambda fields: _pair(fields, "completion")),
    ({"instruction", "input", "output", "system"}, _instruction),
    ({"text"}, lambda fields: TextRow(_text(fields, "text"))),
]
KEYS = frozenset(name for keys, _ in _SHAPES for name in keys)
