"""Records to rows: picks the shape by the keys, and sees that each key is used, listed as unused, or refused."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llmft.data.read.values import RowError, plain_key, with_plain_keys
from llmft.data.shape.rows import ANSWERS, KEYS, SHAPES, ChatRow, Fields, PromptRow, Row, Shape, TextRow, TokenRow
from llmft.runtime import listed

_WAY_OUT = "in dataset.ignore_columns"
_OF_A_SHAPE = {name for shape in SHAPES for name in shape.required} - {"text"}
MEDIA = {"image", "images", "video", "videos", "audio", "audios"}
_MASKS = {"completion_mask", "assistant_masks", "loss_mask"}
# The answer depends on these, or they are part of it.
_CONTEXT = {
    *("input", "context", "history", "documents", "system", "system_prompt", "system_message", "tools", "functions"),
    *("chat_template_kwargs", "tool_calls", "reasoning", "reasoning_content", "thinking"),
}
_PAIR, _VERDICTS = ("chosen", "rejected"), ("label", "kto_tag")
_OF_A_MESSAGE = {"train", "training", "mask", "loss", *_MASKS, *MEDIA}
_KNOWN = {*KEYS, *MEDIA, *_MASKS, *_CONTEXT, *_PAIR, *_VERDICTS, "question", "answer"}


def parse_row(record: Mapping[str, Any], columns: Mapping[Any, str], ignored: Collection[str] = ()) -> Row:
    """`columns` maps our key names to the record's. A shape that it names wins over any other in the record.

    `ignored` are plain keys to take out of its messages.
    """
    fields = renamed(record, columns)
    left_out = [
        ours for ours in columns if record.get(ours) is not None and ours not in map(plain_key, columns.values())
    ]
    rest = {name: value for name, value in fields.items() if value is not None}
    if all(name in rest for name in _PAIR) and any(rest[name] != "" for name in _PAIR):
        raise RowError(
            "the row has chosen and rejected, and this objective would use neither; set objective.name to dpo, orpo, "
            f"simpo, kto or reward. To train on one, set columns: {{response: chosen}}, or else list both {_WAY_OUT}."
        )
    row = _shape_of(fields, columns, record).parse(rest)
    for name in rest.keys() & _KNOWN:
        _require_no_loss(row, name, rest[name], is_chosen=name in columns, has_columns=bool(columns))
    if isinstance(row, ChatRow):
        left_out += _without_keys(row, ignored)
    return dataclasses.replace(row, unused=tuple(map(str, [*rest, *left_out]))) if rest or left_out else row


def renamed(record: Mapping[str, Any], columns: Mapping[Any, str]) -> Fields:
    keys = {ours: theirs if theirs in record else plain_key(theirs) for ours, theirs in columns.items()}
    exact = set(map(plain_key, set(keys.values()) & record.keys()))
    record = with_plain_keys(record, {*_KNOWN, *keys.values()} - exact if keys else _KNOWN)
    for ours, theirs in keys.items():
        if theirs not in record:
            raise RowError(
                f'columns.{ours} names "{columns[ours]}", but the keys are {listed(record, "and")}; '
                "mend the name or the row."
            )
    fields = {name: value for name, value in record.items() if name not in keys.values()}
    return fields | {ours: record[theirs] for ours, theirs in keys.items()}


def _shape_of(fields: Fields, columns: Mapping[Any, str], keys: Collection[str]) -> Shape:
    shapes = [shape for shape in SHAPES if columns.keys() <= shape.required | shape.optional]
    if not shapes:
        raise RowError(
            f"columns maps {listed(columns, 'and')}, which belong to no one shape, so one would be left out; "
            "use prompt and response, or instruction, input and output."
        )
    present = {name for name, value in fields.items() if value is not None}
    if len(whole := [shape for shape in shapes if shape.required <= present]) == 1 and "text" not in present:
        return whole[0]
    # A table has no null, and fills the other shapes' cells with nothing.
    shapes.sort(
        key=lambda shape: (all(fields.get(name) == "" for name in shape.required), shape.required.isdisjoint(columns))
    )
    for shape in shapes:
        if shape.required <= present:
            return shape
        # Files that mix shapes fill the other shapes' keys with null, but never half of one.
        if shape.required <= fields.keys() and not shape.required.isdisjoint(present) and "text" in present:
            break
    if empty := [name for shape in SHAPES for name in sorted(shape.required) if fields.get(name, "") is None]:
        raise RowError(f"{empty[0]} is null; give it a value or remove the row.")
    raise RowError(
        f"the keys ({listed(keys, 'and')}) match no known shape: text, prompt with response, instruction with output, "
        "messages or input_ids. Say which key is which in the dataset's section, as in "
        "columns: {prompt: KEY, response: KEY}."
    )


def _require_no_loss(row: Row, name: str, value: Any, is_chosen: bool, has_columns: bool) -> None:
    """For a key that `row` does not use."""
    if value in ("", [], {}, "[]", "{}"):
        return
    if name in _VERDICTS and not isinstance(row, TextRow) and plain_key(value) in ("true", "false", "0", "1"):
        raise RowError(
            f"{name} says whether the answer is good, and this objective would learn the bad ones too; "
            f"set objective.name=kto, or keep only the good rows, and list {name} {_WAY_OUT}."
        )
    matters = MEDIA | (_MASKS if not isinstance(row, TokenRow) or row.labels is row.input_ids else set())
    if isinstance(row, TextRow):
        matters |= set() if has_columns else {*_OF_A_SHAPE, *_CONTEXT, "question", "answer"}
    elif not isinstance(row, TokenRow):
        if isinstance(value, str) and any(value.strip() in text for text in _texts(row, name)):
            return
        matters |= _CONTEXT | (set() if has_columns else _OF_A_SHAPE)
    if name in matters or is_chosen:
        used = {TextRow: "text", TokenRow: "input_ids", ChatRow: "a chat"}.get(type(row), "a prompt and its answer")
        raise RowError(
            f"the row is read as {used}, so {name} would be left out; check the keys' names, bring it in with columns "
            f"or preprocessing_fn, or list it {_WAY_OUT}."
        )


def _texts(row: PromptRow | ChatRow, name: str) -> Iterator[str]:
    """Those of which the key may be a copy."""
    messages = (row if isinstance(row, ChatRow) else row.as_chat()).messages
    is_answer = name in (*ANSWERS, "reasoning", "reasoning_content", "thinking")
    return (message["content"] for message in messages if (message["role"] == "assistant") == is_answer)


def _without_keys(row: ChatRow, ignored: Collection[str]) -> set[str]:
    """Takes those out of its messages, and returns the ones that were there."""
    found = set()
    for number, message in enumerate(row.messages, start=1):
        for key in message.keys() - {"role", "content"} if len(message) > 2 else ():
            if plain_key(key) in ignored:
                found.add(key)
                del message[key]
            elif plain_key(key) in _OF_A_MESSAGE and message[key] not in ("", []):
                fix = "remove it" if plain_key(key) in MEDIA else "write weight: 0 to leave a reply untrained"
                raise RowError(f"message {number} has {key}, which would be left out; {fix}, or list it {_WAY_OUT}.")
    return found
