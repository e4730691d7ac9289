"""A model's answer as text, or as the message that its template would render that way."""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Sequence
from os.path import commonprefix
from typing import Any

from llmft.data.read.values import RowError
from llmft.data.shape.messages import END_THINK, THINK, Message
from llmft.data.tokenize.chat.call_syntax import CallSyntax, find_call_syntax
from llmft.data.tokenize.chat.replies import Replies
from llmft.data.tokenize.chat.template import CALLING, LATER, QUESTION, REPLY, STAND_IN
from llmft.data.tokenize.text.positions import TextTokenizer

_REMEMBERED = 256


class ReplyReader:
    """For the rows that share a template's `arguments`, as JSON, and have tools or none."""

    def __init__(self, text: TextTokenizer, stops: Collection[int], arguments: str = "{}", has_tools: bool = False):
        self._text, self._stops, self._template = text, stops, (json.loads(arguments), has_tools)
        self._size = len(text.tokenizer)
        # An answer is read several times, for its scorers and for its file.
        self._decode = functools.lru_cache(_REMEMBERED)(self._decode_anew)

    def text(self, answer: Sequence[int]) -> str:
        """Without special tokens."""
        if (rest := self._apart(answer)[1]) != self.decoded(answer) or not self._special.search(rest):
            return self._plain(rest)
        return self.decoded(answer, skip_special_tokens=True)

    def message(self, answer: Sequence[int], tools: Sequence[Any] = ()) -> Message:
        reasoning, rest = self._apart(answer)
        message = {"role": "assistant"} | ({"reasoning_content": self._plain(reasoning).strip()} if reasoning else {})
        # Bare JSON is a call only where there are tools.
        syntax = self._calls if self._calls and (tools or not self._calls.opening.lstrip().startswith("{")) else None
        content, calls = syntax.read(rest, tools) if syntax else (rest, [])
        if calls:
            return message | {"content": self._plain(content).strip(), "tool_calls": calls}
        return message | {"content": self.text(answer)}

    def decoded(self, answer: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Without its stop token."""
        tokens = answer[:-1] if answer and answer[-1] in self._stops else answer
        return self._decode(tuple(tokens), skip_special_tokens)

    def _decode_anew(self, tokens: tuple[int, ...], skip_special_tokens: bool) -> str:
        # A model may have more rows than its tokenizer has tokens.
        known = [token for token in tokens if token < self._size]
        return str(self._text.tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def _apart(self, answer: Sequence[int]) -> tuple[str, str]:
        """The reasoning and the rest, where only special tokens would tell them apart."""
        reasoning, rest, (opening, closing) = "", self.decoded(answer), self._around_reasoning
        if closing and (closing in rest or rest.lstrip().startswith(opening)):
            reasoning, _, rest = rest.partition(closing)
            reasoning, rest = reasoning.strip().removeprefix(opening), rest.lstrip()
        elif END_THINK in self._header and THINK not in self._header and END_THINK not in rest:
            # The prompt has opened the reasoning, and it has not ended.
            rest = THINK + rest
        if self._special.search(header := self._header.strip()) and rest.lstrip().startswith(header):
            rest = rest.lstrip().removeprefix(header)
        return reasoning, rest

    def _plain(self, text: str) -> str:
        return self._special.sub("", text)

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        tokenizer = self._text.tokenizer
        added = (token.content for token in getattr(tokenizer, "added_tokens_decoder", {}).values() if token.special)
        spellings = sorted({*tokenizer.all_special_tokens, *added}, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    @functools.cached_property
    def _around_reasoning(self) -> tuple[str, str]:
        for message in (REPLY, CALLING):
            opening, _, after = self._written(message | {"reasoning_content": LATER}).partition(LATER)
            own = len(after) - len(commonprefix([after[::-1], self._written(message)[::-1]]))
            if self._special.search(closing := after[:own].strip() or after.partition(STAND_IN)[0].strip()):
                return opening.strip(), closing
            if after:
                break
        return "", ""

    @functools.cached_property
    def _header(self) -> str:
        """What a reply without reasoning starts with."""
        return self._written(REPLY).partition(STAND_IN)[0]

    @functools.cached_property
    def _calls(self) -> CallSyntax | None:
        return find_call_syntax(self._written)

    @functools.cached_property
    def _replies(self) -> Replies:
        return Replies(self._text, *self._template)

    def _written(self, message: Message) -> str:
        """What the model would write for it, before its stop token. Nothing, if the template has no way to say it."""
        with contextlib.suppress(RowError):
            if self._text.tokenizer.chat_template and (
                reply := self._replies.attempt([QUESTION, message], self._replies.template.made_up_tools)
            ):
                return reply.text.removesuffix(self._replies.ending(message).spelling)
        return ""
