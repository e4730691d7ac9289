"""What the spelling of a special token means inside a row's text."""

import dataclasses
import functools
import re
from typing import Any, Literal

from llmft.data.read.values import RowError
from llmft.data.shape.messages import END_THINK, THINK, Message
from llmft.data.shape.rows import ChatRow
from llmft.data.tokenize.chat.endings import control_tokens
from llmft.data.tokenize.chat.replies import Replies
from llmft.data.tokenize.chat.template import LATER, QUESTION, REPLY, Template
from llmft.data.tokenize.text.positions import BREAK, TextTokenizer

Meaning = Literal["text", "tokens"] | None


class SpecialTokens:
    def __init__(self, text: TextTokenizer, meaning: Meaning):
        self._text, self.meaning = text, meaning

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        tokenizer = self._text.tokenizer
        added = (token.content for token in getattr(tokenizer, "added_tokens_decoder", {}).values() if token.special)
        tokens = {*tokenizer.all_special_tokens, *added}
        if tokenizer.chat_template:
            # Not every tokenizer calls its headers special.
            chat = Template(tokenizer).probe(QUESTION, REPLY, QUESTION | {"content": LATER}, REPLY)
            tokens |= set(map(self._text.spelling, control_tokens(self._text, chat))) - {THINK, END_THINK}
        return re.compile("|".join(map(re.escape, sorted(filter(str.strip, tokens), key=len, reverse=True))) or "(?!)")

    def as_meant(self, text: str) -> str:
        """For a row without a chat template."""
        return self._as_text(text) if self.meaning == "text" else text

    def chat_as_meant(self, row: ChatRow, replies: Replies) -> ChatRow:
        texts = (message["content"] if len(message) == 2 else str(message) for message in row.messages)
        if not any(map(self.pattern.search, texts)) and not (row.tools and self.pattern.search(str(row.tools))):
            return row
        messages = [self._message(message, turn, replies) for turn, message in enumerate(row.messages)]
        return dataclasses.replace(row, messages=messages, tools=self._value(row.tools, "a tool", ()))

    def _message(self, message: Message, turn: int, replies: Replies) -> Message:
        is_reply = message["role"] == "assistant"
        if is_reply and self.meaning != "text":
            content, ending = message["content"].rstrip(), replies.ending(message).spelling
            message = message | {"content": content.removesuffix(ending)} if content.endswith(ending) else message
        return self._value(message, f"message {turn + 1}", (THINK, END_THINK) * is_reply)

    def _value(self, value: Any, name: str, markup: tuple[str, ...]) -> Any:
        if isinstance(value, dict):
            return {self._value(key, name, markup): self._value(item, name, markup) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, name, markup) for item in value]
        if not isinstance(value, str) or self.meaning == "tokens":
            return value
        if self.meaning == "text":
            return self._as_text(value, markup)
        for token in self.pattern.findall(value):
            if token not in markup:
                raise RowError(
                    f"{name} spells the special token {token}; remove it, or say what it means with "
                    "dataset.special_tokens: text or tokens."
                )
        return value

    def _as_text(self, text: str, markup: tuple[str, ...] = ()) -> str:
        return self.pattern.sub(
            lambda found: found[0] if found[0] in markup else found[0][0] + BREAK + found[0][1:], text
        )
