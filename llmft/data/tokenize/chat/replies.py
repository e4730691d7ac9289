"""What inference gives the model before a reply, and what the model must write from there."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from llmft.data.read.values import RowError
from llmft.data.shape.messages import END_THINK, THINK, Message, reasoning_of
from llmft.data.tokenize.chat.dropped import Dropped, dropped
from llmft.data.tokenize.chat.endings import Ending, find_ending
from llmft.data.tokenize.chat.template import (
    ARGUMENTS,
    EARLIER,
    REPLY,
    STAND_IN,
    USE_OURS,
    Template,
    argument_names,
    source_of,
)
from llmft.data.tokenize.text.positions import TextTokenizer

_EMPTY_REASONING = re.compile(rf"(\s|{THINK}|{END_THINK})*$")


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    """Up to and including the token that ends the turn."""
    rest: str
    """What the template writes after that, if the chat ends here."""


class Replies:
    """For the chats that share a template's arguments, and have tools or none."""

    def __init__(self, text: TextTokenizer, arguments: Mapping[str, Any], has_tools: bool):
        self.text, self.template = text, Template(text.tokenizer, arguments, has_tools)
        self.dropped = Dropped(self.template)
        self._endings = functools.cache(functools.partial(find_ending, self.template, text))
        self._with = functools.cache(lambda name, value: Replies(text, {**arguments, name: value}, has_tools))

    def ending(self, message: Message) -> Ending:
        return self._endings("tool_calls" in message)

    def at(self, messages: Sequence[Message], tools: Sequence[Any], turn: int) -> Reply:
        reply, name = self.attempt(messages[: turn + 1], tools), f"message {turn + 1}"
        part = self.dropped.missing_part(messages[turn], reply.text if reply else self._added(messages, tools, turn))
        if reply is not None and part is None:
            ending = self.ending(messages[turn]).spelling
            if (count := reply.text.count(ending)) > 1 and count > 1 + str(messages[turn]).count(ending):
                raise RowError(
                    f"the chat template writes {ending} within {name}, where the model would stop; {USE_OURS}."
                )
            return reply
        if argument := self._reconciling_argument(messages[: turn + 1], tools):
            raise RowError(
                f"the chat template's generation prompt does not lead to {name} as it is written; "
                f"set tokenizer.{ARGUMENTS}: {{{argument}}}, or give the row a key {ARGUMENTS} with that."
            )
        if part:
            raise dropped(f"the {part} of {name}")
        raise RowError(
            f"the chat template writes {name} otherwise than its own generation prompt starts it; {USE_OURS}."
        )

    def _added(self, messages: Sequence[Message], tools: Sequence[Any], turn: int) -> str:
        marked = [*messages[: turn - 1], messages[turn - 1] | {"content": EARLIER}, messages[turn]]
        return self.template.render(marked, tools).rpartition(EARLIER)[2]

    def attempt(self, messages: Sequence[Message], tools: Sequence[Any]) -> Reply | None:
        """For the last message. None if the template does not agree with itself."""
        render, (*history, message) = self.template.render, messages
        whole = render(messages, tools)
        if history:
            prompt = render(history, tools, prompts=True)
        else:
            # transformers renders no empty chat.
            prompt = commonprefix([whole, render([REPLY], tools).partition(STAND_IN)[0]])
        rendered = whole[len(prompt) :] if whole.startswith(prompt) else self._after_the_prompt(history, message, tools)
        return None if rendered is None else Reply(prompt, *self.ending(message).split(rendered))

    def _after_the_prompt(self, history: list[Message], message: Message, tools: Sequence[Any]) -> str | None:
        """Only what follows the message before counts, since a reply may change how earlier ones render."""
        history = [*history[:-1], history[-1] | {"content": EARLIER}]
        prompt, whole, plain = (
            self.template.render([*history, *last], tools, prompts=not last).rpartition(EARLIER)[2]
            for last in ([], [message], [REPLY])
        )
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The generation prompt goes on past a reply's header, as to open the reasoning or to leave it empty.
        opening = plain.partition(STAND_IN)[0]
        header = _EMPTY_REASONING.sub("", opening, count=1)
        if not (prompt.startswith(header) and whole.startswith(header)):
            return None
        added, answer, reasoning = prompt[len(header) :], whole[len(header) :], reasoning_of(message).strip()
        if END_THINK in opening[len(header) :] or (answer.lstrip().startswith(THINK) and END_THINK in answer):
            answer = answer.partition(END_THINK)[2].lstrip() if added.strip() else answer
        answer = answer.removeprefix(opening[len(header) :])
        if added.rstrip().endswith(THINK):
            return f"{reasoning}\n{END_THINK}\n\n{answer.lstrip()}"
        return None if reasoning and added.strip() else answer

    def _reconciling_argument(self, messages: Sequence[Message], tools: Sequence[Any]) -> str | None:
        """By trial, so that the message names only what works."""
        for name in argument_names(source_of(self.text.tokenizer)):
            for value in (True, False):
                # A name that is no argument can break the template in any way.
                with contextlib.suppress(Exception):
                    other = self._with(name, value)
                    if (reply := other.attempt(messages, tools)) and not other.dropped.missing_part(
                        messages[-1], reply.text
                    ):
                        return f"{name}: {str(value).lower()}"
        return None
