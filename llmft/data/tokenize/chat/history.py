"""Finds all earlier replies in a later one's prompt with one rendering, however many they are."""

import functools
import itertools
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from llmft.data.shape.messages import Message, answer_of, reasoning_of
from llmft.data.tokenize.chat.endings import opening_token
from llmft.data.tokenize.chat.replies import Replies
from llmft.data.tokenize.chat.template import CALLING, EARLIER, LATER, QUESTION, REPLY, RESULT, STAND_IN

Span = tuple[int, int]
_MARK = re.compile(rf"{EARLIER}(\d+){LATER}")


def spans_in_history(
    replies: Replies, history: Sequence[Message], tools: Sequence[Any], prompt: str
) -> dict[int, Span] | None:
    """By turn. `prompt` is how `history` renders. Replies in a row share one span. None if one cannot be found."""
    marked = [
        message
        if message["role"] == "assistant" or (message["role"] == "system" and not message["content"])
        else message | {"content": f"{EARLIER}{turn}{LATER}"}
        for turn, message in enumerate(history)
    ]
    first, *others = _MARK.split(replies.template.render(marked, tools, prompts=True))
    spans, position = dict[int, Span](), 0
    # Between two marks stands only what the template and the assistant have written.
    for before, part in [(-1, first), *zip(map(int, others[::2]), others[1::2], strict=True)]:
        if before >= len(history):
            return None
        position += len(history[before]["content"].strip()) if before >= 0 else 0
        if (position := prompt.find(part, position)) < 0:
            return None
        later = range(before + 1, len(history))
        if turns := list(itertools.takewhile(lambda turn: history[turn]["role"] == "assistant", later)):
            if before < 0:
                start = len(commonprefix([part, replies.at(history, tools, 0).prompt]))
            else:
                asked, header = _headers(replies, follows_a_result=history[before]["role"] == "tool")
                start = len(asked if part.startswith(asked) else commonprefix([part, header]))
            spans |= dict.fromkeys(turns, (position + start, position + _end(replies, history[turns[-1]], part)))
        position += len(part)
    return spans


def is_as_written(
    replies: Replies, messages: Sequence[Message], tools: Sequence[Any], text: str, spans: dict[int, Span]
) -> bool:
    """Whether `text` has these replies as the model wrote them, each after the prompt that it was given.

    Rendering each one's prompt would take time in the square of the turns. So that is done for the first and the last
    of each kind, and the others must hold their texts as they are.
    """
    kinds: dict[Any, list[int]] = {}
    for turn, (start, end) in spans.items():
        message, reply = messages[turn], text[start:end]
        answer, reasoning = answer_of(message), reasoning_of(message)
        if not all(part.strip() in reply for part in (answer, reasoning)):
            return False
        shapes = ((bool(part), part[:1].isspace(), part[-1:].isspace()) for part in (answer, reasoning))
        neighbours = (messages[other]["role"] for other in (turn - 1, turn + 1))
        calls = min(len(message.get("tool_calls", ())), 2)
        kinds.setdefault((*shapes, *neighbours, calls, answer == message["content"]), []).append(turn)
    for turn in {turn for turns in kinds.values() for turn in (turns[0], turns[-1])}:
        own, (start, end) = replies.at(messages, tools, turn), spans[turn]
        if (own.prompt, own.text) != (text[:start], text[start:end]):
            return False
    return True


@functools.lru_cache(16)
def _headers(replies: Replies, follows_a_result: bool) -> tuple[str, str]:
    """What follows the content before a reply: in the generation prompt, and in the history."""
    before = [QUESTION, CALLING, RESULT | {"content": EARLIER}] if follows_a_result else [QUESTION]
    asked, earlier = (
        replies.template.probe(*before, *more, prompts=True).partition(LATER)[0].rpartition(EARLIER)[2]
        for more in ([], [REPLY, QUESTION | {"content": LATER}])
    )
    return asked, commonprefix([asked, earlier])


def _end(replies: Replies, message: Message, part: str) -> int:
    """Where the last reply in `part` ends. The history may end one with another token than the model does, or none."""
    if (at := part.rfind(spelling := replies.ending(message).spelling)) >= 0:
        return at + len(spelling)
    after, length_of_ending = _after_an_earlier_reply(replies)
    return len(part) - len(after) + length_of_ending if part.endswith(after) else len(part)


@functools.lru_cache(16)
def _after_an_earlier_reply(replies: Replies) -> tuple[str, int]:
    text = replies.template.probe(QUESTION, REPLY, QUESTION | {"content": LATER}, prompts=True)
    after = text.partition(LATER)[0].rpartition(STAND_IN)[2]
    ending = opening_token(replies.text, after)
    return after, len(ending.added or "") if ending else 0
