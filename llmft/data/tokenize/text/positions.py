"""A text's tokens and their places in it, in memory that does not grow with the text."""

import functools
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.data.tokenize.text.word_memo import Tokens, WordMemo, tokens_of

# Unicode keeps these for a program's own use.
BREAK = "\ufdd0"
"""It gets no token, and no token reaches across it."""
_ANCHOR = "\ufdd1"
# In characters. A tokenizer takes some 400 bytes for each.
WINDOW, _OVERLAP = 2**16, 2**10
# Fewer would not repay the check of a memo.
_TEXTS_WITHOUT_A_MEMO = 32


class TextTokenizer:
    """It adds no BOS or EOS."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase):
        self.tokenizer = tokenizer
        added = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        if tokenizer.unk_token_id != tokenizer.eos_token_id:
            added.discard(tokenizer.unk_token_id)
        self.control_ids = {token for token in added if self.spelling(token).strip()}
        self.remembered_ids = functools.lru_cache(256)(self.ids)
        self._texts = 0
        self._memo: WordMemo | None = None

    def spelling(self, token: int) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(token))

    def ids(self, text: str) -> list[int]:
        first, *others = text.split(BREAK)
        ids = self.tokenizer.encode(first, add_special_tokens=False, verbose=False)
        return ids + [token for part in others for token in self.continuation(part)]

    def continuation(self, text: str) -> list[int]:
        """Without the space that some tokenizers put before a text."""
        if BREAK in text:
            return [token for part in text.split(BREAK) for token in self.continuation(part)]
        anchor, ids = self.remembered_ids(_ANCHOR), self.ids(_ANCHOR + text)
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.ids(text)

    def tokens(self, text: str, enough: int | None = None) -> "TextTokens":
        """Of a long text, it may leave out what comes after more than `enough` tokens."""
        if BREAK in text or not getattr(self.tokenizer, "is_fast", False):
            return TextTokens(self, text, np.array(self.ids(self.shortened(text, enough)), np.int32), None)
        self._texts += 1
        if self._texts == _TEXTS_WITHOUT_A_MEMO:
            self._memo = WordMemo.if_exact(self.tokenizer)
        ids, starts, ends = (len(text) > WINDOW and self._by_windows(text, enough)) or self._placed(text)
        return TextTokens(self, text, ids, (starts, ends))

    def shortened(self, text: str, enough: int | None) -> str:
        """A start of it that has the same first `enough` tokens, and more."""
        size = WINDOW
        while enough is not None and size < len(text):
            if len(self.ids(text[: size - _OVERLAP])) > enough:
                return text[:size]
            size *= 2
        return text

    def _placed(self, text: str) -> Tokens:
        return self._memo.tokens_of(text) if self._memo else tokens_of(self.tokenizer, text)

    def _by_windows(self, text: str, enough: int | None) -> Tokens | None:
        """None if two windows do not agree where they meet."""
        parts, count, start, seam = list[np.ndarray](), 0, 0, np.empty((3, 0), np.int32)
        while enough is None or count <= enough:
            table = np.stack(self._placed(text[start : start + WINDOW]), dtype=np.int32)
            table[1:] += start
            own = table[:, table[1].searchsorted(seam[1, 0]) if parts else 0 :]
            if not np.array_equal(own[:, : seam.shape[1]], seam):
                return None
            if start + WINDOW >= len(text):
                parts.append(own)
                break
            end, end_of_seam = own[1].searchsorted([start + WINDOW - _OVERLAP, start + WINDOW - _OVERLAP // 2])
            if not 0 < end < end_of_seam:
                return None
            parts.append(own[:, :end])
            count, seam = count + end, own[:, end:end_of_seam]
            start = int(own[1, own[1].searchsorted(seam[1, 0] - _OVERLAP)])
        ids, starts, ends = np.concatenate(parts, axis=1)
        return ids, starts, ends


@dataclass(frozen=True)
class TextTokens:
    """Positions are those of characters."""

    source: TextTokenizer
    text: str
    ids: np.ndarray
    places: tuple[np.ndarray, np.ndarray] | None
    """Where each token starts and ends, if the tokenizer tells."""

    def count_before(self, position: int) -> int:
        """How many tokens lie wholly before `position`."""
        if self.places is not None:
            return int(self.places[1].searchsorted(position, "right"))
        return len(commonprefix([self.ids.tolist(), self._ids_up_to(position)]))

    def count_reaching(self, position: int) -> int:
        """How many tokens it takes to cover the text before `position`."""
        return self.count_before(position) if self.places is None else int(self.places[0].searchsorted(position))

    def alone(self, position: int) -> tuple[int, list[int]]:
        """The text before `position`, had it ended there, is so many of these tokens and then those others."""
        if self.places is None:
            return 0, self._ids_up_to(position)
        # No token reaches across a control token.
        earlier = range(self.count_before(position) - 1, -1, -1)
        if (last := next((at for at in earlier if self.ids[at] in self.source.control_ids), None)) is None:
            return 0, self._ids_up_to(position)
        tail = self.text[self.places[0][last] : position]
        ids = self.source.remembered_ids(tail) if len(tail) < _OVERLAP else self.source.ids(tail)
        return (last, ids[ids.index(self.ids[last]) :]) if self.ids[last] in ids else (0, self._ids_up_to(position))

    def _ids_up_to(self, position: int) -> list[int]:
        return self.source.ids(self.source.shortened(self.text[:position], len(self.ids)))
