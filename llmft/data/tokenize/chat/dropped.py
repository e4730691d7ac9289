"""Refuses a chat of which the template would leave a part out."""

import functools
from collections.abc import Sequence
from typing import Any

from llmft.data.read.values import RowError
from llmft.data.shape.messages import Message, answer_of, reasoning_of
from llmft.data.tokenize.chat.template import CALLING, EARLIER, LATER, QUESTION, REPLY, STAND_IN, USE_OURS, Template

_MOST_SHAPES = 1024


class Dropped:
    def __init__(self, template: Template):
        self._template = template
        self._whole_shapes: set[Any] = set()
        self._rendered_content = functools.cache(self._probe_content)

    def require_context(self, messages: Sequence[Message], tools: Sequence[Any]) -> None:
        """`messages` end in a reply. Marks stand in for the texts, which a template may trim or quote."""
        shape = tuple((each["role"], bool(each["content"]), len(each.get("tool_calls", ()))) for each in messages)
        if shape in self._whole_shapes:
            return
        marked = [_marked(message, turn) for turn, message in enumerate(messages)]
        text = self._template.render(marked, tools)
        found = self._template.render(marked[:-1], tools, prompts=True) + text if len(marked) > 1 else text
        marks = {part.partition(LATER)[0] for part in found.split(EARLIER)}
        for turn, (role, has_content, calls) in enumerate(shape):
            if any(f"{turn}.{call}" not in marks for call in range(calls)):
                raise dropped(f"a tool call in message {turn + 1}")
            if has_content and role != "assistant" and str(turn) not in marks:
                raise dropped(f"the content of message {turn + 1} ({role})")
        if tools and self._template.render(marked) == text:
            raise dropped("the row's tools")
        if len(self._whole_shapes) < _MOST_SHAPES:
            self._whole_shapes.add(shape)

    def missing_part(self, message: Message, reply: str) -> str | None:
        """What `reply`, the text of that message, lacks."""
        if not _holds(reply, reasoning_of(message)):
            return "reasoning"
        if not (answer := answer_of(message)).strip():
            return None
        rendered = self._rendered_content("tool_calls" in message)
        is_quoted = f'{STAND_IN}"' not in rendered
        return None if STAND_IN in rendered and (is_quoted or _holds(reply, answer)) else "content"

    def _probe_content(self, has_calls: bool) -> str:
        reply = _marked(CALLING, 0) if has_calls else REPLY
        return self._template.probe(QUESTION, reply | {"content": f'{STAND_IN}"'})


def dropped(part: str) -> RowError:
    return RowError(f"the chat template drops {part}; take that out of the row, or {USE_OURS}.")


def _holds(text: str, part: str) -> bool:
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def _marked(message: Message, turn: int) -> Message:
    calls = [
        call | {"function": {"name": f"{EARLIER}{turn}.{number}{LATER}", "arguments": {}}}
        for number, call in enumerate(message.get("tool_calls", ()))
    ]
    content = message["content"] and f"{EARLIER}{turn}{LATER}"
    return message | {"content": content} | ({"tool_calls": calls} if calls else {})
