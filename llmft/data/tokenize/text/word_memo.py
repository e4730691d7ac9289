"""Tokenises each distinct word once, for the tokenizers whose tokens for a word depend on no other word.

The tokenizers library spends most of its time on splitting and aligning text, which its own cache does not spare it.
"""

import itertools
import json
import operator
import re
import string
from array import array
from typing import Any, Self

import numpy as np
from transformers import PreTrainedTokenizerBase

# A single space, with no kind of blank on either side.
_CUT = re.compile(r" (?<=[!-~\w] )(?=[!-~\w\0])")
# Put before an added token, so that the markup between two turns is a word of its own. It stands for no character.
_GAP = " \0"
_MOST_WORDS, _LONGEST_WORD = 2**17, 80
_LOCAL_STEPS = {"Sequence", "NFC", "ByteLevel", "Digits", "Metaspace", "Split"}
_LOOKS_AROUND = re.compile(r"\(\?(<|=|!(?!\\S\)))|(?<!\\)\$|(?<![\[\\])\^|\\[bBAzZG]")
_SPANS_A_CUT = re.compile(r"[^▁\s][▁ ]")

Tokens = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A text's ids, and the positions at which each starts and ends in it."""


def tokens_of(tokenizer: PreTrainedTokenizerBase, text: str) -> Tokens:
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans = np.fromiter(itertools.chain.from_iterable(encoding["offset_mapping"]), np.int32)
    return np.array(encoding["input_ids"], np.int32), spans[::2], spans[1::2]


class WordMemo:
    def __init__(self, tokenizer: PreTrainedTokenizerBase):
        self._tokenizer = tokenizer
        self._known: dict[str, bytes] = {}
        """For a word and the space before it, each token's id, its end after the last one's, and its width."""
        added = [token for token in tokenizer.added_tokens_decoder.values() if not token.normalized]
        spellings = sorted((token.content for token in added), key=len, reverse=True)
        are_plain = added and not any(token.lstrip or token.single_word for token in added)
        self._added = re.compile("|".join(map(re.escape, spellings)) if are_plain else "(?!)")

    @classmethod
    def if_exact(cls, tokenizer: PreTrainedTokenizerBase) -> Self | None:
        """None unless the tokenizer's parts are known to keep words apart, and a trial gives its very own result."""
        trial = _trial_text(tokenizer)
        if not _keeps_words_apart(tokenizer, trial):
            return None
        memo = cls(tokenizer)
        return memo if all(map(np.array_equal, memo.tokens_of(trial), tokens_of(tokenizer, trial))) else None

    def tokens_of(self, text: str) -> Tokens:
        first, *words = _CUT.split(self._added.sub(lambda found: _GAP + found[0], text))
        if not words or "\0" in text:
            return tokens_of(self._tokenizer, text)
        if len(self._known) > _MOST_WORDS:
            self._known.clear()
        # The last may end in a blank, so that it cannot stand before another.
        last = words.pop()
        records: list[Any] = list(map(self._known.get, words))
        unknown = list(itertools.compress(itertools.count(), map(operator.not_, records)))
        if (made := self._records(first, [*map(words.__getitem__, unknown), last])) is None:
            return tokens_of(self._tokenizer, text)
        opening, *found, closing = made
        for at, record in zip(unknown, found, strict=True):
            records[at] = record
            if len(words[at]) <= _LONGEST_WORD:
                self._known[words[at]] = record
        table = np.frombuffer(b"".join([opening, *records, closing]), np.int32).reshape(-1, 3)
        ends = table[:, 1].cumsum()
        return table[:, 0], ends - table[:, 2], ends

    def _records(self, first: str, words: list[str]) -> list[bytes] | None:
        """From one call of the tokenizer. None if a word's tokens do not reach its end, as when it drops a byte."""
        backend = self._tokenizer.backend_tokenizer
        # Whoever called the tokenizer last may have left these on.
        backend.no_truncation()
        backend.no_padding()
        parts = [part.replace(_GAP, "") for part in (first, *(f" {word}" for word in words))]
        encoding = backend.encode("".join(parts), add_special_tokens=False)
        records, record, reached = [], array("i"), 0
        limits = itertools.accumulate(map(len, parts))
        limit = next(limits)
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if end > limit:
                if reached != limit:
                    return None
                records.append(record.tobytes())
                record, limit = array("i"), next(limits, 0)
            record.extend((id_, end - reached, end - start))
            reached = end
        return [*records, record.tobytes()] if len(records) == len(words) else None


def _trial_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """Every kind of character meets every other across a cut."""
    words = [
        *string.punctuation,
        "a",
        "Z",
        "7",
        "123",
        "é",
        "я",
        "字",
        "'s",
        "e\u0301x",
        "x\n\ny",
        "x  y",
        "x\t\U0001f600!",
    ]
    words += [word for token in list(tokenizer.get_added_vocab())[:4] for word in (token, f"a{token}\n{token}b")]
    return " ".join(word for pair in itertools.product(words, repeat=2) for word in pair)


def _keeps_words_apart(tokenizer: Any, trial: str) -> bool:
    backend = tokenizer.backend_tokenizer
    if type(backend.model).__name__ != "BPE" or backend.model.dropout or backend.pre_tokenizer is None:
        return False
    if any(token.rstrip or _SPANS_A_CUT.search(token.content) for token in backend.get_added_tokens_decoder().values()):
        return False
    try:
        parts = [json.loads(part.__getstate__()) for part in (backend.normalizer, backend.pre_tokenizer) if part]
    # A part that is written in Python cannot be looked into.
    except Exception:
        return False
    if not all(map(_is_local, parts)):
        return False
    starts = {span[0] for _, span in backend.pre_tokenizer.pre_tokenize_str(trial)}
    if starts.issuperset(cut.start() for cut in _CUT.finditer(trial)):
        return True
    # SentencePiece's kind merges over the whole text, but may have no token that reaches into the next word.
    is_whole_text = parts[-1]["type"] == "Metaspace" and not backend.model.ignore_merges
    return is_whole_text and not any(map(_SPANS_A_CUT.search, backend.get_vocab()))


def _is_local(part: dict[str, Any]) -> bool:
    if part["type"] not in _LOCAL_STEPS or _LOOKS_AROUND.search(part.get("pattern", {}).get("Regex", "")):
        return False
    return all(map(_is_local, part.get("normalizers") or part.get("pretokenizers") or ()))
