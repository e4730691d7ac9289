"""Rows to sequences: the token ids, and which of them are trained."""

import functools

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.batches.sample import TokenSequence, trained_on
from llmft.config import DatasetConfig
from llmft.data.read.values import RowError
from llmft.data.shape.rows import ChatRow, PromptRow, Row, TextRow, TokenRow
from llmft.data.tokenize.chat.special_tokens import SpecialTokens
from llmft.data.tokenize.chat.splitting import ChatEncoder
from llmft.data.tokenize.chat.template import USE_OURS
from llmft.data.tokenize.summary import Finding
from llmft.data.tokenize.text.positions import TextTokenizer

Encoded = tuple[list[TokenSequence], set[Finding]]


class Encoder:
    """All but a document may be cut short anywhere after more than `enough` tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, config: DatasetConfig, enough: int | None = None):
        self._tokenizer, self._config, self.enough = tokenizer, config, enough

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is None:
            raise RowError("the row holds text, but the model comes without a tokenizer; set tokenizer.name.")
        return self._tokenizer

    @functools.cached_property
    def text(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer)

    @functools.cached_property
    def special(self) -> SpecialTokens:
        return SpecialTokens(self.text, self._config.special_tokens)

    @functools.cached_property
    def chats(self) -> ChatEncoder:
        if not self.tokenizer.chat_template:
            raise RowError(f"the row is a chat, but the tokenizer has no chat template; {USE_OURS}.")
        return ChatEncoder(self.text, self.special, self._config, self.enough)

    @functools.cached_property
    def own_ids(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text, such as its BOS token, and after it."""
        bare, full = self.text.ids("a"), self.tokenizer.encode("a")
        start = full.index(bare[0]) if bare and bare[0] in full else 0
        return full[:start], full[start + len(bare) :]

    def encode(self, row: Row, stops: set[int]) -> Encoded:
        """The tokens that end its answers are added to `stops`."""
        match row:
            case TokenRow(input_ids, labels):
                return [TokenSequence(np.array(input_ids, np.int32), np.array(labels, np.int32))], set()
            case TextRow(text):
                # A document may well bring its own first and last token.
                inner = text.removeprefix(self.tokenizer.bos_token or "").removesuffix(self.tokenizer.eos_token or "")
                return [self._plain("", text, stops, None)] if text else [], self.findings([inner], [])
            case PromptRow(prompt, response, system) if not self.tokenizer.chat_template:
                texts = [system, prompt, response.removesuffix(self.tokenizer.eos_token or "")]
                prompt = "\n\n".join(filter(None, [system, prompt]))
                is_apart = not prompt or prompt[-1].isspace() or response[:1].isspace()
                sequence = self._plain(prompt if is_apart else f"{prompt}\n", response, stops, self.enough)
                return [sequence], self.findings(texts, [response])
        chat = row if isinstance(row, ChatRow) else row.as_chat()
        turns = self.chats.trained_turns(chat)
        spoken = [chat.messages[turn]["content"] for turn in turns if "tool_calls" not in chat.messages[turn]]
        return self.chats.encode(chat, turns, stops) if turns else [], self.findings([], spoken)

    def stops_of_chats(self) -> set[int]:
        """All that the template ends turns with, once a chat has been encoded."""
        return self.chats.possible_stops() if "chats" in vars(self) else set()

    def findings(self, texts: list[str], answers: list[str]) -> set[Finding]:
        is_unsaid = self._config.special_tokens is None
        found = (
            {Finding.SPECIAL_TOKEN} if texts and is_unsaid and any(map(self.special.pattern.search, texts)) else set()
        )
        return found if all(map(str.strip, answers)) else found | {Finding.EMPTY_REPLY}

    def _plain(self, prompt: str, answer: str, stops: set[int], enough: int | None) -> TokenSequence:
        if (eos := self.tokenizer.eos_token_id) is None:
            raise RowError(
                "the tokenizer has no EOS token to end the text with; name one in tokenizer.kwargs.eos_token."
            )
        prompt, answer = self.special.as_meant(prompt), self.special.as_meant(answer)
        tokens, opening = self.text.tokens(prompt + answer, enough), self.own_ids[0]
        opening = [] if tokens.ids[: len(opening)].tolist() == opening else opening
        closing = [] if answer and tokens.ids[-1:].tolist() == [eos] else [eos]
        stops.add(eos)
        ids = np.concatenate([opening, tokens.ids, closing], dtype=np.int32, casting="unsafe")
        return trained_on(ids, [slice(len(opening) + tokens.count_before(len(prompt)) if prompt else 0, None)])
