"""Finds the assistant's replies in what a chat template renders, with no markers in the template."""

import bisect
import functools
import json
from collections.abc import Iterator
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from llmft.data.messages import Message
from llmft.data.rows import ChatRow
from llmft.data.tokenizer import template_date
from llmft.data.values import RowError
from llmft.errors import first_line

# Private-use characters: no template treats them specially.
_STAND_IN, _END_OF_EARLIER = "\ue000", "\ue001"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_THINK, _END_THINK = "<think>", "</think>"


class RenderedChat:
    """Making one raises a `RowError` if the template leaves out part of the row."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, row: ChatRow):
        self._tokenizer, self._tools = tokenizer, row.tools
        # Or a run that resumes on the next day would have other examples.
        self._clock: dict[str, Any] = {"strftime_now": date.strftime} if (date := template_date(tokenizer)) else {}
        errors = []
        for messages in _spellings(row.messages):
            try:
                self._messages, self.text = messages, self._render(messages, row.tools)
                self._require_nothing_dropped()
                return
            except RowError as error:
                errors.append(error)
        raise errors[0]

    def reply_span(self, turn: int) -> tuple[int, int]:
        """Where the content of message `turn` stands in `text`.

        It is what changes when that content alone is replaced. Rendering the chat turn by turn would go wrong with
        templates that rewrite earlier turns.
        """
        if span := self._verbatim_spans.get(turn):
            return span
        replaced = self._with(turn, _as_stand_in(self._messages[turn]))
        if replaced == self.text:
            raise _dropped(f"message {turn + 1}, a reply")
        start = _shared_start(self.text, replaced)
        end = len(self.text) - _shared_start(self.text[start:][::-1], replaced[start:][::-1])
        return self._with_opening_of_reasoning(start, end), end

    @functools.cached_property
    def _verbatim_spans(self) -> dict[int, tuple[int, int]]:
        """Of all plain replies from one rendering, if the template copies them as they are and changes nothing else."""
        turns = [turn for turn, message in enumerate(self._messages) if _is_plain_reply(message)]
        if len(turns) < 2:
            return {}
        replaced = [_as_stand_in(message) if _is_plain_reply(message) else message for message in self._messages]
        first, *following = self._render(replaced, self._tools).split(_STAND_IN)
        spans, parts, end = {}, [first], len(first)
        for turn, after in zip(turns, following, strict=False):
            parts += [content := self._messages[turn]["content"], after]
            spans[turn], end = (end, end + len(content)), end + len(content) + len(after)
        return spans if len(following) == len(turns) and "".join(parts) == self.text else {}

    def call_span(self, turn: int) -> tuple[int, int]:
        """The same for a message with tool calls, and up to the end of its stop token.

        Taking a call out changes how later turns render, so its extent is read where the chat ends with it. The
        first call's name ties that rendering to the whole one.
        """
        message, before = self._messages[turn], self._messages[:turn]
        # Only what follows the message before counts, as the call may change earlier turns too.
        before[-1:] = [earlier | {"content": _END_OF_EARLIER} for earlier in before[-1:]]
        last, plain, renamed = (
            self._render([*before, ending], self._tools).rpartition(_END_OF_EARLIER)[2]
            for ending in (message, _as_stand_in(message), _renamed(message))
        )
        name_in_last, name = _shared_start(last, renamed), _shared_start(self.text, self._with(turn, _renamed(message)))
        opening = last[_shared_start(last, plain) : name_in_last]
        start = name - _shared_start(self.text[:name][::-1], opening[::-1])
        end = name + _shared_start(self.text[name:], last[name_in_last:].rstrip())
        return self._with_opening_of_reasoning(start, end), end

    def _with_opening_of_reasoning(self, start: int, end: int) -> int:
        """A template may open an empty block of reasoning for the stand-in too, which hides that part of the reply."""
        opened = self.text.rfind(_THINK, 0, start)
        is_just_before = opened >= 0 and not self.text[opened + len(_THINK) : start].strip()
        return opened if is_just_before and _END_THINK in self.text[start:end] else start

    def _require_nothing_dropped(self) -> None:
        for turn, message in enumerate(self._messages):
            name = f"message {turn + 1}"
            if (calls := message.get("tool_calls")) and self._with(turn, _renamed(message)).count(_STAND_IN) < len(
                calls
            ):
                raise _dropped(f"a tool call in {name}")
            # A template may trim or quote content, so only its having no effect shows that it is dropped.
            content = (message["content"] or "").strip()
            if content not in self.text and self._with(turn, message | {"content": _STAND_IN}) == self.text:
                raise _dropped(f"the content of {name} ({message['role']})")
        if self._tools and self._render(self._messages, []) == self.text:
            raise _dropped("the row's tools")
        # That of earlier turns may go: inference will not see it either.
        last = self._messages[-1]
        inline = (last["content"] or "").rpartition(_END_THINK)[0].rpartition(_THINK)[2]
        thoughts = [inline, *(str(last.get(key, "")) for key in _REASONING_KEYS)]
        if last["role"] == "assistant" and not all(thought.strip() in self.text for thought in thoughts):
            raise _dropped("the last reply's reasoning")

    def _with(self, turn: int, message: Message) -> str:
        return self._render([*self._messages[:turn], message, *self._messages[turn + 1 :]], self._tools)

    def _render(self, messages: list[Message], tools: list[Any]) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **self._clock)
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError(
                f"the chat template refuses this row ({first_line(error)}); "
                "mend the row or set tokenizer.chat_template."
            ) from None


def _shared_start(first: str, second: str) -> int:
    """The length of the two texts' common start."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: not first.startswith(second[:length]))


def _dropped(part: str) -> RowError:
    return RowError(
        f"the chat template drops {part}; set tokenizer.chat_template to a .jinja file or a tokenizer that renders it, "
        "or take it out of the row."
    )


def _is_plain_reply(message: Message) -> bool:
    content = message["content"]
    return (
        message["role"] == "assistant" and bool(content) and _END_THINK not in content and "tool_calls" not in message
    )


def _as_stand_in(message: Message) -> Message:
    said = ("tool_calls", *_REASONING_KEYS)
    return {key: value for key, value in message.items() if key not in said} | {"content": _STAND_IN}


def _renamed(message: Message) -> Message:
    return message | {
        "tool_calls": [call | {"function": call["function"] | {"name": _STAND_IN}} for call in message["tool_calls"]]
    }


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """The usual one first. Some templates want a call's arguments as JSON text, and some its empty content as null."""
    yield messages
    if any("tool_calls" in message for message in messages):
        for empty in ("", None):
            yield [_in_openais_spelling(message, empty) if "tool_calls" in message else message for message in messages]


def _in_openais_spelling(message: Message, empty: str | None) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message["tool_calls"]]
    return message | {"content": message["content"] or empty, "tool_calls": calls}
