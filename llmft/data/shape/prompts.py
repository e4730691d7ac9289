"""Rows that hold a prompt for the model to answer, with columns for whoever scores the answer."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from llmft.data.read.values import RowError, with_plain_keys
from llmft.data.shape.answers import Answered, Columns, ObjectiveKeys, Parser, Record
from llmft.data.shape.keys import MEDIA, renamed
from llmft.data.shape.messages import out_of_cell, parse_messages, reply_out_of_cell, spelled_roles
from llmft.data.shape.rows import ANSWERS
from llmft.runtime import listed

_PROMPTS = ("messages", "conversations", "prompt", "instruction")
# A row's shape either uses these or refuses them.
_AROUND_A_PROMPT = {*MEDIA, "system", "system_prompt", "system_message", "history", "tools", "functions"}
_AROUND_A_PROMPT |= {"input", "context", "documents", "chat_template_kwargs"}


@dataclasses.dataclass(frozen=True)
class Asked(Answered):
    """Its one row ends with a stand-in for the answer."""

    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def beside(self, ignored: Record) -> Self:
        return dataclasses.replace(self, columns=_for_scorers(ignored) | dict(self.columns))


@dataclasses.dataclass(frozen=True)
class Prompts(ObjectiveKeys):
    questions: dict[float, Any] = dataclasses.field(default_factory=dict, compare=False)
    """Those that have been read to train on, by their samples' numbers."""

    def split(self, record: Record, columns: Columns, parse: Parser) -> Asked:
        fields = {name: value for name, value in renamed(record, columns).items() if value is not None}
        present = [name for name in _PROMPTS if fields.get(name, "") != ""]
        if (key := next(iter(sorted(present, key=lambda name: name not in columns)), None)) is None:
            raise RowError(
                f"there is no prompt among the keys ({listed(record, 'and')}); fill in prompt or messages, or name "
                "its key, as in columns: {prompt: KEY}."
            )
        answers = [name for name in ANSWERS if name in columns] or ANSWERS
        response = next((fields[name] for name in answers if _is_filled(fields.get(name, ""))), None)
        response = response if key == "instruction" else reply_out_of_cell(response, fields[key], "response")
        wanted = _AROUND_A_PROMPT | ({*(columns or present)} - {*ANSWERS, key})
        own = {name: fields[name] for name in fields if name in wanted}
        prompt = fields[key] if key == "instruction" else out_of_cell(fields[key], key)
        if key in _PROMPTS[:2] or isinstance(prompt, list):
            key, prompt = key if key in _PROMPTS[:2] else "messages", parse_messages(prompt, key)
            response = out_of_cell(response, "response") if "assistant" in spelled_roles(response) else response
            if prompt and prompt[-1]["role"] == "assistant":
                last = prompt.pop()
                response = (last if "tool_calls" in last else last["content"]) if response is None else response
            if not prompt or prompt[-1]["role"] == "assistant":
                raise RowError("the chat has nothing to answer; end it with a user's message or a tool's result.")
        others = _for_scorers(record)
        for unreadable in (value for value in others.values() if isinstance(value, RowError)):
            raise unreadable
        if response is not None or "response" in others:
            others["response"] = response
        return Asked([parse(own | {key: prompt, "response": "A"}, {})], columns=others)


def _is_filled(value: Any) -> bool:
    return value != "" and not (isinstance(value, float) and math.isnan(value))


def _for_scorers(record: Record) -> dict[str, Any]:
    return {str(name): value for name, value in with_plain_keys(record, {"prompt"}).items() if name != "prompt"}
