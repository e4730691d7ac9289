"""Rows that hold several answers to one prompt, or a number, as an objective asks for them."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from os.path import commonprefix
from typing import Any, Self

from llmft.data.read.values import RowError, as_text, plain_key, shown, with_plain_keys
from llmft.data.shape.keys import renamed
from llmft.data.shape.messages import out_of_cell, parse_messages
from llmft.data.shape.rows import ANSWERS, ChatRow, PromptRow, Row, TextRow, TokenRow

_PROMPTS = ("prompt", "instruction", "messages", "conversations")

Record = Mapping[str, Any]
Columns = Mapping[Any, str]
Parser = Callable[[Record, Columns], Row]


@dataclasses.dataclass(frozen=True)
class Answered:
    rows: list[Row]
    """One for each answer."""
    number: float = 0
    classes: tuple[int, ...] = ()
    numbers_apart: tuple[float, ...] = ()
    """With these, each answer is an example of its own."""

    def beside(self, ignored: Record) -> Self:
        """With what `ignore_columns` has kept out of it."""
        rows = [dataclasses.replace(row, unused=(*row.unused, *map(str, ignored))) for row in self.rows]
        return dataclasses.replace(self, rows=rows)


@dataclasses.dataclass(frozen=True)
class ObjectiveKeys:
    answers: tuple[str, ...] = ()
    number: str | None = None
    usual_number: float | None = None
    """For a row that has none."""

    @property
    def names(self) -> list[str]:
        return list(filter(None, [*self.answers, self.number]))

    def settings(self) -> list[Any]:
        """All that decides what a row becomes."""
        return self.names

    def described(self, number: float, classes: tuple[int, ...]) -> dict[str, Any]:
        """An example's, as its row would have it."""
        return {self.number: number} if self.number else {}

    def split(self, record: Record, columns: Columns, parse: Parser) -> Answered:
        if not self.names:
            return Answered([parse(record, columns)])
        own, rest, columns = taken_out(record, columns, self.names)
        if self.number and self.usual_number is not None and own[self.number] in (None, ""):
            own[self.number] = self.usual_number
        require(own, self.names)
        answers = {name: own[name] for name in self.answers}
        rows = rows_of_answers(answers, rest, columns, parse) if answers else [parse(rest, columns)]
        return Answered(rows, as_number(own[self.number], self.number) if self.number else 0)


def taken_out(record: Record, columns: Columns, names: Collection[str]) -> tuple[dict[str, Any], Record, Columns]:
    """The values of `names`, or None, and the rest of the record and of the columns."""
    theirs = {name: plain_key(columns.get(name, name)) for name in names}
    if columns:
        # Here its error still lists the row's own keys.
        renamed(record, columns)
    rest = with_plain_keys(record, {*theirs.values()})
    own = {name: rest.pop(key, None) for name, key in theirs.items()}
    return own, rest, {ours: key for ours, key in columns.items() if ours not in names}


def require(own: Record, names: Collection[str]) -> None:
    for name in (name for name in names if own[name] is None):
        raise RowError(
            f"the objective needs {name}; add it to the row, or name its key, as in columns: {{{name}: KEY}}."
        )


def rows_of_answers(answers: Record, rest: Record, columns: Columns, parse: Parser) -> list[Row]:
    """All messages that the answers start with alike are the prompt."""
    for name in (name for name in ANSWERS if columns.get(name, name) != name):
        raise RowError(f"columns.{name} has no use beside {' and '.join(answers)}; remove it.")
    fields = with_plain_keys(rest, {*ANSWERS, *_PROMPTS, "text"})
    answers = {name: out_of_cell(value, name) for name, value in answers.items()}
    # Many files keep the answer for supervised training beside the pair, or the chosen chat once more.
    spare = [name for name in ANSWERS if name in fields and name not in map(plain_key, columns.values())]
    spare += [name for name in _PROMPTS if _starts(fields.get(name), name, answers)]
    fields = {name: value for name, value in fields.items() if name not in spare}
    has_prompt = any(name in columns or fields.get(name) is not None for name in _PROMPTS)
    given = (parse_messages(fields[name], name) for name in _PROMPTS[2:] if fields.get(name) and not columns)
    is_answered, rows = any(each["role"] == "assistant" for each in next(given, [])[-1:]), []
    for name, value in answers.items():
        is_chat = isinstance(value, list) and any(each["role"] != "assistant" for each in parse_messages(value, name))
        if not has_prompt and not is_chat and not isinstance(value, str):
            raise RowError(f"{name} has no prompt to answer; add a prompt, or a chat that asks.")
        if not has_prompt and not is_chat and fields.get("text") is not None:
            raise RowError("text would be left out; if it is the prompt, set columns: {prompt: text}.")
        # Checked here, since `parse` knows it by another key.
        value = value if isinstance(value, list | dict) else as_text(value, name)
        key = "response" if has_prompt else "messages" if is_chat else "text"
        row = parse(fields | ({} if is_answered else {key: value}), columns)
        if is_answered or (has_prompt and (isinstance(row, TextRow | TokenRow) or "response" in row.unused)):
            raise RowError(f"{name} has no prompt to answer; end the chat with a user's message.")
        rows.append(dataclasses.replace(row, unused=(*row.unused, *spare)))
    if len({isinstance(row, TextRow) for row in rows}) > 1:
        raise RowError(
            f"of {' and '.join(answers)} one is text and one a chat; write both in one way, or add a prompt."
        )
    _require_no_prompt_elsewhere([row.text for row in rows if isinstance(row, TextRow)], fields)
    chats = [row.messages for row in rows if isinstance(row, ChatRow)]
    # A plain answer beside one of several messages has its part in what they share.
    chats += [row.as_chat().messages for row in rows if chats and isinstance(row, PromptRow)]
    shared = len(commonprefix([[str(message) for message in chat[:-1]] for chat in chats]))
    for chat in chats:
        if chat[shared:] and chat[shared]["role"] != "assistant":
            raise RowError(
                f"{' and '.join(answers)} differ before any reply, in message {shared + 1}; give them one prompt."
            )
        leave_untrained(chat, shared)
    return rows


def leave_untrained(chat: list[dict[str, Any]], count: int) -> None:
    chat[:count] = [each | {"weight": 0} if each["role"] == "assistant" else each for each in chat[:count]]


def as_number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise RowError(f"{name} is {shown(value)}; write a number, true or false.")


def _require_no_prompt_elsewhere(texts: list[str], fields: Record) -> None:
    """The prompt of bare texts is their common start. A key that says more than that may well be the real one."""
    if len(texts) < 2:
        return
    start = commonprefix(texts)
    sizes = {name: _prompt_size(value) for name, value in fields.items() if value not in texts}
    if sizes and sizes[name := max(sizes, key=sizes.__getitem__)] > len(start):
        raise RowError(
            f"the row has no prompt, and {name} would be left out; if it is the prompt, set columns: "
            f"{{prompt: {name}}}, and if each answer is the whole text, list it in dataset.ignore_columns."
        )
    for name in (name for name in _PROMPTS if name in fields and not start):
        raise RowError(f"{name} is null, and the answers start with no prompt; give it a value or remove the row.")


def _prompt_size(value: Any) -> int:
    """An id or a path counts as one character."""
    text = str(value).strip() if isinstance(value, str | list) and value else ""
    return 1 if text.isascii() and len(text.split()) == 1 else len(text)


def _starts(prompt: Any, name: str, answers: Record) -> bool:
    chats = [chat for chat in answers.values() if isinstance(chat, list)]
    messages = out_of_cell(prompt, name) if chats else None
    return isinstance(messages, list) and any(chat[: len(messages)] == messages for chat in chats)
