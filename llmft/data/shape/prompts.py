"""Rows that hold a prompt for the model to answer, with columns for whoever scores the answer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from llmft.data.read.values import RowError, as_structure, with_plain_keys
from llmft.data.shape.answers import Answered, Columns, ObjectiveKeys, Parser, Record
from llmft.data.shape.keys import MEDIA, renamed
from llmft.data.shape.messages import parse_messages
from llmft.data.shape.rows import ANSWERS, MESSAGES_AS_TEXT
from llmft.runtime import listed

_PROMPTS = ("messages", "conversations", "prompt", "instruction")
# A row's shape either uses these or refuses them.
_AROUND_A_PROMPT = {*MEDIA, "system", "system_prompt", "system_message", "history", "tools", "functions"}
_AROUND_A_PROMPT |= {"input", "context", "documents", "chat_template_kwargs"}


@dataclasses.dataclass(frozen=True)
class Asked(Answered):
    """Its one row ends with a stand-in for the answer."""

    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)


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
        response = next((fields[name] for name in ANSWERS if fields.get(name, "") != ""), None)
        wanted = _AROUND_A_PROMPT | (columns.keys() - {*ANSWERS, key})
        own, prompt = {name: fields[name] for name in fields if name in wanted}, fields[key]
        if key in _PROMPTS[:2] or isinstance(prompt, list) or MESSAGES_AS_TEXT.match(str(prompt)):
            key, prompt = "messages", parse_messages(as_structure(prompt, key), key)
            if prompt and prompt[-1]["role"] == "assistant":
                last = prompt.pop()
                response = (last if "tool_calls" in last else last["content"]) if response is None else response
            if not prompt or prompt[-1]["role"] == "assistant":
                raise RowError("the chat has nothing to answer; end it with a user's message or a tool's result.")
        others = {str(name): value for name, value in with_plain_keys(record, {"prompt"}).items() if name != "prompt"}
        others |= {} if response is None else {"response": response}
        return Asked([parse(own | {key: prompt, "response": "A"}, {})], columns=others)
