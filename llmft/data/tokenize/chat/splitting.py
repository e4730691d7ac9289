"""A chat's sequences. Replies share one as long as each one's prompt starts with all the tokens before."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from llmft.batches.sample import TokenSequence, trained_on
from llmft.config import DatasetConfig
from llmft.data.read.values import RowError
from llmft.data.shape.rows import ChatRow
from llmft.data.tokenize.chat.history import Span, is_as_written, spans_in_history
from llmft.data.tokenize.chat.replies import Replies, Reply
from llmft.data.tokenize.chat.special_tokens import SpecialTokens
from llmft.data.tokenize.chat.template import ARGUMENTS, CALLING, REPLY, unread_argument
from llmft.data.tokenize.text.positions import TextTokenizer

# Up to so many, rendering each one's own prompt is no slower than finding them all in the last.
_FEW_REPLIES = 8


@dataclass
class _Text:
    text: str
    spans: list[Span] = field(default_factory=list)
    """Of its trained replies."""

    def with_reply(self, reply: Reply) -> "_Text":
        return _Text(reply.prompt + reply.text, [*self.spans, (len(reply.prompt), len(reply.prompt) + len(reply.text))])


class ChatEncoder:
    """A sequence may be cut short anywhere after more than `enough` tokens, and then still ends in a target."""

    def __init__(self, text: TextTokenizer, special: SpecialTokens, config: DatasetConfig, enough: int | None):
        self._text, self._special, self._config, self._enough = text, special, config, enough
        self._replies = functools.lru_cache(64)(self._replies_for)

    def trained_turns(self, row: ChatRow) -> list[int]:
        turns = [turn for turn, message in enumerate(row.messages) if message["role"] == "assistant"]
        turns = turns[-1:] if self._config.target_responses == "last" else turns
        return [turn for turn in turns if row.messages[turn].get("weight") != 0]

    def encode(self, row: ChatRow, turns: list[int], stops: set[int]) -> list[TokenSequence]:
        """The tokens that end its replies are added to `stops`."""
        replies = self._replies(json.dumps(row.arguments) if row.arguments else "{}", bool(row.tools))
        row = self._special.chat_as_meant(row, replies)
        replies.dropped.require_context(row.messages[: turns[-1] + 1], row.tools)
        sequences: list[TokenSequence] = []
        for text, is_followed_by_longer in self._texts(row, turns, replies):
            sequences += self._sequences(text)
            if is_followed_by_longer and self._starts_too_late(sequences[-1]):
                break
        stops.update(replies.ending(row.messages[turn]).token for turn in turns)
        return sequences

    def whole(self, row: ChatRow) -> np.ndarray:
        """The ids of the chat as its template renders it."""
        replies = self._replies(json.dumps(row.arguments), bool(row.tools))
        row = self._special.chat_as_meant(row, replies)
        replies.dropped.require_context(row.messages, row.tools)
        return self._text.tokens(replies.template.render(row.messages, row.tools), self._enough).ids

    def prompt(self, row: ChatRow, stops: set[int]) -> list[int]:
        """The ids before its last message. The tokens that could end that are added to `stops`."""
        replies = self._replies(json.dumps(row.arguments), bool(row.tools))
        row = self._special.chat_as_meant(row, replies)
        replies.dropped.require_context(row.messages, row.tools)
        stops.update(replies.ending(message).token for message in [REPLY, *[CALLING] * bool(row.tools)])
        return self._text.tokens(replies.template.render(row.messages[:-1], row.tools, True), self._enough).ids.tolist()

    def possible_stops(self) -> set[int]:
        replies = self._replies("{}", False)
        return {replies.ending(message).token for message in (REPLY, CALLING)}

    def _replies_for(self, arguments: str, has_tools: bool) -> Replies:
        if problem := unread_argument(self._text.tokenizer, json.loads(arguments)):
            raise RowError(f"{ARGUMENTS}: {problem}, or list {ARGUMENTS} in dataset.ignore_columns.")
        return Replies(self._text, json.loads(arguments), has_tools)

    def _texts(self, row: ChatRow, turns: list[int], replies: Replies) -> Iterator[tuple[_Text, bool]]:
        """With each, whether its first reply answers the user. Reasoning that is dropped later cannot precede that."""
        last, first = replies.at(row.messages, row.tools, turns[-1]), turns[0]
        if (text := self._found_in_the_last_prompt(row, turns, replies, last)) is None:
            text = _Text("")
            for turn in turns:
                reply = last if turn == turns[-1] else replies.at(row.messages, row.tools, turn)
                if not reply.prompt.startswith(text.text):
                    yield text, row.messages[first - 1]["role"] == "user"
                    text, first = _Text(""), turn
                text = text.with_reply(reply)
        # Stored runs have the whole rendering, with what follows the last target.
        whole = text.text + last.rest
        if turns[-1] < len(row.messages) - 1:
            with contextlib.suppress(RowError):
                whole = replies.template.render(row.messages, row.tools)
        yield _Text(whole if whole.startswith(text.text) else text.text, text.spans), False

    def _found_in_the_last_prompt(self, row: ChatRow, turns: list[int], replies: Replies, last: Reply) -> _Text | None:
        is_whole, earlier = self._config.whole_chats, turns[:-1]
        if not earlier or (len(turns) <= _FEW_REPLIES and not is_whole):
            return None
        found = spans_in_history(replies, row.messages[: turns[-1]], row.tools, last.prompt) or {}
        spans = {turn: found[turn] for turn in earlier if turn in found}
        untrained = {found[turn] for turn in found.keys() - spans.keys()}
        if len(spans) == len(earlier) and untrained.isdisjoint(spans.values()):
            if is_whole or is_as_written(replies, row.messages, row.tools, last.prompt, spans):
                return _Text("", sorted(set(spans.values()))).with_reply(last)
        elif is_whole:
            raise RowError("the replies cannot be told apart in the chat template's history; set whole_chats to false.")
        return None

    def _sequences(self, text: _Text) -> Iterator[TokenSequence]:
        tokens, trained = self._text.tokens(text.text, self._enough), list[slice]()
        for start, end in text.spans:
            if self._enough is not None and (first := tokens.count_before(start)) > self._enough:
                trained.append(slice(min(first, len(tokens.ids) - 1), None))
                break
            count, own = tokens.alone(start)
            if tokens.ids[count : count + len(own)].tolist() == own:
                trained.append(slice(count + len(own), tokens.count_reaching(end)))
            elif self._config.whole_chats and (start, end) != text.spans[-1]:
                trained.append(slice(tokens.count_before(start), tokens.count_reaching(end)))
            else:
                # A token spans the prompt's end. The model gets the prompt's own tokens, and must go on from those.
                reply = self._text.continuation(self._text.shortened(text.text[start:end], self._enough))
                ids = np.concatenate([tokens.ids[:count], own, reply], dtype=np.int32, casting="unsafe")
                yield trained_on(ids, [*trained, slice(count + len(own), None)])
                trained = []
        if trained:
            yield trained_on(tokens.ids, trained)

    def _starts_too_late(self, sequence: TokenSequence) -> bool:
        enough = self._enough
        return (
            enough is not None and not TokenSequence(sequence.input_ids[:enough], sequence.labels[:enough]).num_targets
        )
