"""Rows to examples: the token ids, and which of them are trained."""

import functools
import re
from collections import defaultdict
from os.path import commonprefix
from typing import Literal

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.data.chat import RenderedChat
from llmft.data.example import IGNORED, Example
from llmft.data.findings import Finding
from llmft.data.rows import ChatRow, PromptRow, Row, TextRow, TokenRow
from llmft.data.values import RowError
from llmft.data.word_memo import Tokens, WordMemo, tokens_of

# Fewer would not repay the check of a memo.
_TEXTS_WITHOUT_A_MEMO = 32


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, target_responses: Literal["all", "last"] = "all"):
        self._tokenizer = tokenizer
        self._target_responses = target_responses
        self._opening = _opening_ids(tokenizer) if tokenizer else []
        self._control_ids = _control_ids(tokenizer) if tokenizer else set()
        self._is_blank = functools.cache(lambda token: not str(self.tokenizer.decode([token])).strip())
        self._special_token = _special_token_pattern(tokenizer)
        self._found: set[Finding] = set()
        self._texts = 0
        self._memo: WordMemo | None = None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is None:
            raise RowError("the row holds text, but the model comes without a tokenizer; set tokenizer.name.")
        return self._tokenizer

    def encode(self, row: Row, stops: defaultdict[str, set[int]]) -> tuple[Example, set[Finding]]:
        """The tokens that end its trained replies are added to `stops`, as an `Account` keeps them."""
        self._found, self._stops = set(), stops
        return self._example_of(row), self._found

    def _example_of(self, row: Row) -> Example:
        match row:
            case TokenRow(input_ids, labels):
                return Example(np.array(input_ids, np.int32), np.array(labels, np.int32))
            case TextRow(text):
                # A document may well bring its own first and last token.
                self._look_at(
                    [text.removeprefix(self.tokenizer.bos_token or "").removesuffix(self.tokenizer.eos_token or "")], []
                )
                return self._plain("", text) if text else _example([], [])
            case PromptRow(prompt, response, system) if self.tokenizer.chat_template:
                turns = [("system", system)] * bool(system) + [("user", prompt), ("assistant", response)]
                return self._chat(ChatRow([{"role": role, "content": content} for role, content in turns]))
            case PromptRow(prompt, response, system):
                self._look_at([system, prompt, response.removesuffix(self.tokenizer.eos_token or "")], [response])
                prompt = "\n\n".join(filter(None, [system, prompt]))
                is_apart = not prompt or prompt[-1].isspace() or response[:1].isspace()
                return self._plain(prompt if is_apart else f"{prompt}\n", response)
            case ChatRow():
                return self._chat(row)

    def findings(self, texts: list[str], answers: list[str]) -> set[Finding]:
        has_special = self._special_token and any(map(self._special_token.search, texts))
        found = {Finding.SPECIAL_TOKEN} if has_special else set()
        return found if all(map(str.strip, answers)) else found | {Finding.EMPTY_REPLY}

    def _look_at(self, texts: list[str], answers: list[str]) -> None:
        self._found |= self.findings(texts, answers)

    def _tokens(self, text: str) -> "_Tokens":
        if not getattr(self.tokenizer, "is_fast", False):
            return _Tokens(self.tokenizer, text, None)
        self._texts += 1
        if self._texts == _TEXTS_WITHOUT_A_MEMO:
            self._memo = WordMemo.if_exact(self.tokenizer)
        return _Tokens(
            self.tokenizer, text, self._memo.tokens_of(text) if self._memo else tokens_of(self.tokenizer, text)
        )

    def _plain(self, prompt: str, answer: str) -> Example:
        eos = self.tokenizer.eos_token_id
        if eos is None:
            raise RowError(
                "the tokenizer has no EOS token to end the text with; name one in tokenizer.kwargs.eos_token."
            )
        tokens = self._tokens(prompt + answer)
        opening = [] if tokens.ids[: len(self._opening)] == self._opening else self._opening
        closing = [] if answer and tokens.ids[-1:] == [eos] else [eos]
        ids = [*opening, *tokens.ids, *closing]
        self._stops["last"].add(eos)
        return _example(ids, [slice(len(opening) + tokens.count_before(len(prompt)) if prompt else 0, None)])

    def _chat(self, row: ChatRow) -> Example:
        if not self.tokenizer.chat_template:
            raise RowError(
                "the row is a chat, but the tokenizer has no chat template; "
                "set tokenizer.chat_template to a .jinja file or a chat model's name, or use prompt and response rows."
            )
        replies = [turn for turn, message in enumerate(row.messages) if message["role"] == "assistant"]
        replies = replies[-1:] if self._target_responses == "last" else replies
        replies = [turn for turn in replies if row.messages[turn].get("weight") != 0]
        if not replies:
            return _example([], [])
        spoken = [row.messages[turn]["content"] for turn in replies if "tool_calls" not in row.messages[turn]]
        self._look_at([message["content"] for message in row.messages], spoken)
        chat = RenderedChat(self.tokenizer, row)
        tokens = self._tokens(chat.text)
        trained = []
        for turn in replies:
            if "tool_calls" in row.messages[turn]:
                start, end = chat.call_span(turn)
                after, kind = self._before_own_stop(tokens, end), "call"
            else:
                start, end = chat.reply_span(turn)
                after, kind = tokens.count_reaching(end), "last" if turn == len(row.messages) - 1 else "earlier"
            trained.append(slice(tokens.count_before(start), self._past_stop(tokens, after, self._stops[kind])))
        return _example(tokens.ids, trained)

    def _before_own_stop(self, tokens: "_Tokens", end: int) -> int:
        """For a span that may include its stop token."""
        count = tokens.count_before(end)
        while self._is_blank(tokens.ids[count - 1]):
            count -= 1
        return count - (tokens.ids[count - 1] in self._control_ids)

    def _past_stop(self, tokens: "_Tokens", after_content: int, stops: set[int]) -> int:
        """The index after a reply's last trained token: its stop token, if the template writes one."""
        for index in range(after_content, len(tokens.ids)):
            if not self._is_blank(token := tokens.ids[index]):
                if token not in self._control_ids:
                    break
                stops.add(token)
                return index + 1
        self._found.add(Finding.NO_STOP_TOKEN)
        return after_content


class _Tokens:
    """A text's token ids, and the way from a character's position to a token's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str, placed: Tokens | None):
        """`placed` is None for a tokenizer that gives no positions."""
        self._tokenizer, self._text, self._placed = tokenizer, text, placed
        self.ids: list[int] = self._encoded(text) if placed is None else placed[0].tolist()

    def _encoded(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def count_before(self, position: int) -> int:
        """How many tokens lie wholly before `position`."""
        if self._placed is not None:
            return int(self._placed[2].searchsorted(position, "right"))
        return len(commonprefix([self.ids, self._encoded(self._text[:position])]))

    def count_reaching(self, position: int) -> int:
        """How many tokens it takes to cover the text before `position`."""
        count = self.count_before(position)
        straddles = self._placed is not None and count < len(self.ids) and self._placed[1][count] < position
        return count + bool(straddles)


def _example(ids: list[int], trained: list[slice]) -> Example:
    input_ids = np.array(ids, np.int32)
    labels = np.full_like(input_ids, IGNORED)
    for span in trained:
        labels[span] = input_ids[span]
    return Example(input_ids, labels)


def _opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a text: its BOS token, or nothing."""
    bare, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return full[: full.index(bare[0])] if bare and bare[0] in full else []


def _control_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    return {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}


def _special_token_pattern(tokenizer: PreTrainedTokenizerBase | None) -> re.Pattern[str] | None:
    if tokenizer is None:
        return None
    added = (token.content for token in getattr(tokenizer, "added_tokens_decoder", {}).values() if token.special)
    tokens = sorted({*tokenizer.all_special_tokens, *added})
    return re.compile("|".join(map(re.escape, tokens))) if tokens else None
