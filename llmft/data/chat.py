"""Finds the assistant's replies in what a chat template renders, with no markers in the template."""

import json
from os.path import commonprefix
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from llmft.data.messages import Message
from llmft.data.rows import ChatRow
from llmft.data.values import RowError
from llmft.errors import first_line

# A private-use character: no template treats it specially.
_STAND_IN = "\ue000"
_WHAT_A_REPLY_SAYS = ("tool_calls", "reasoning_content", "reasoning", "thinking")


class RenderedChat:
    """Making one raises a `RowError` if the template leaves out part of the row."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, row: ChatRow):
        self._tokenizer, self._messages, self._tools = tokenizer, row.messages, row.tools
        try:
            self.text = self._render(self._messages, self._tools)
        except RowError:
            # Some templates want a call's arguments as JSON text.
            self._messages = [_with_arguments_as_text(message) for message in row.messages]
            self.text = self._render(self._messages, self._tools)
        self._require_nothing_dropped()

    def reply_span(self, turn: int) -> tuple[int, int]:
        """Where the content and the tool calls of message `turn` stand in `text`.

        It is what changes when those alone are replaced. Rendering the chat turn by turn would go wrong with
        templates that rewrite earlier turns.
        """
        message = self._messages[turn]
        bare = {key: value for key, value in message.items() if key not in _WHAT_A_REPLY_SAYS}
        replaced = self._with(turn, bare | {"content": _STAND_IN})
        if replaced == self.text:
            raise _dropped(f"message {turn + 1}, a reply")
        start = len(commonprefix([self.text, replaced]))
        end = len(self.text) - len(commonprefix([self.text[start:][::-1], replaced[start:][::-1]]))
        # The template may write for the stand-in what the reply itself starts with, such as <think>.
        content = message["content"].strip()
        if content and (found := self.text.rfind(content, max(0, start - len(content) + 1), end)) >= 0:
            start = min(start, found)
        return start, end

    def _require_nothing_dropped(self) -> None:
        for turn, message in enumerate(self._messages):
            name = f"message {turn + 1}"
            if "tool_calls" in message:
                renamed = [
                    call | {"function": call["function"] | {"name": _STAND_IN}} for call in message["tool_calls"]
                ]
                if self._with(turn, message | {"tool_calls": renamed}).count(_STAND_IN) < len(renamed):
                    raise _dropped(f"a tool call in {name}")
            # A template may trim or quote content, so only its having no effect shows that it is dropped.
            content = message["content"].strip()
            if content not in self.text and self._with(turn, message | {"content": _STAND_IN}) == self.text:
                raise _dropped(f"the content of {name} ({message['role']})")
        if self._tools and self._render(self._messages, []) == self.text:
            raise _dropped("the row's tools")

    def _with(self, turn: int, message: Message) -> str:
        return self._render([*self._messages[:turn], message, *self._messages[turn + 1 :]], self._tools)

    def _render(self, messages: list[Message], tools: list[Any]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError(
                f"the chat template refuses this row ({first_line(error)}); "
                "mend the row or set tokenizer.chat_template."
            ) from None


def _dropped(part: str) -> RowError:
    return RowError(
        f"the chat template drops {part}; set tokenizer.chat_template to a .jinja file or a tokenizer that renders it, "
        "or take it out of the row."
    )


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
