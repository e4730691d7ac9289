"""Rows for a model that scores them: tokenised whole, as plain transformers will be given them."""

from typing import Any

import numpy as np

from llmft.batches.sample import TokenSequence
from llmft.data.shape.rows import PromptRow, Row, TextRow, TokenRow
from llmft.data.tokenize.samples import SampleMaker
from llmft.data.tokenize.sequences import Encoded
from llmft.data.tokenize.summary import Summary
from llmft.kinds import CAUSAL_SCORER, ENCODER_SCORER


class ScoredMaker(SampleMaker):
    """A sequence's labels are its token types."""

    kind = CAUSAL_SCORER

    def _encode(self, row: Row, summary: Summary) -> Encoded:
        if isinstance(row, TokenRow):
            return [_typed(row.input_ids)], set()
        if isinstance(row, TextRow) and (self.kind.sees_ahead or not self.keys.answers):
            return self._as_the_tokenizer_has(row.text, row.pair)
        if isinstance(row, PromptRow) and self.kind.sees_ahead and not self.encoder.tokenizer.chat_template:
            return self._as_the_tokenizer_has("\n\n".join(filter(None, [row.system, row.prompt])), row.response)
        if isinstance(row, TextRow) or (isinstance(row, PromptRow) and not self.encoder.tokenizer.chat_template):
            sequences, found = self.encoder.encode(row, set())
            return [_typed(sequence.input_ids) for sequence in sequences], found
        return [_typed(self.encoder.chats.whole(row.as_chat() if isinstance(row, PromptRow) else row))], set()

    def _as_the_tokenizer_has(self, first: str, second: str) -> Encoded:
        enough, given = self.encoder.enough, [first, second] if second else [first]
        if not any(given):
            return [], set()
        tokenizer, texts = self.encoder.tokenizer, [self.encoder.text.shortened(text, enough) for text in given]
        is_text = self.config.special_tokens == "text"
        options = {"split_special_tokens": is_text, "return_special_tokens_mask": is_text, "verbose": False}
        tokens: Any = tokenizer(*texts, **options)
        if enough is not None and len(tokens["input_ids"]) > enough:
            if second and tokens.is_fast and tokenizer.truncation_side == "right":
                texts = _with_the_shorter_cut(texts, tokens, 2 * enough)
            cut = tokenizer(*texts, **options, truncation=True, max_length=enough)
            # The last token once more, so that the row counts as cut, and the cut takes nothing else.
            tokens = {name: ids + ids[-1:] for name, ids in cut.items()}
            # A tokenizer keeps its last call's limit, and would be exported with it.
            tokenizer("")
        sequence = _typed(tokens["input_ids"], tokens.get("token_type_ids"))
        if is_text and tokenizer.is_fast:
            sequence = self._spelled_out(sequence, tokens["special_tokens_mask"])
        return [sequence], self.encoder.findings(given, [])

    def _spelled_out(self, sequence: TokenSequence, is_added: list[int]) -> TokenSequence:
        """A Unigram vocabulary has its special tokens as pieces too, which `split_special_tokens` leaves whole."""
        text, as_meant = self.encoder.text, self.encoder.special.as_meant
        pieces = [
            text.continuation(as_meant(text.spelling(token))) if token in text.control_ids and not added else [token]
            for token, added in zip(sequence.input_ids.tolist(), is_added, strict=True)
        ]
        types = [own for own, piece in zip(sequence.labels.tolist(), pieces, strict=True) for _ in piece]
        return _typed([token for piece in pieces for token in piece], types)

    def _targets(self, sequence: TokenSequence) -> int:
        return len(sequence)

    def _is_document(self, row: Row) -> bool:
        return False

    def _without_the_common_start(self, answers: list[list[TokenSequence]]) -> list[list[TokenSequence]]:
        return answers


class EncoderScoredMaker(ScoredMaker):
    kind = ENCODER_SCORER

    def _cut(self, sequence: TokenSequence) -> TokenSequence:
        """It keeps its closing token."""
        kept = np.arange(min(len(sequence), self.max_seq_len))
        if sequence.input_ids[-1] in self._special_ids:
            kept[-1] = len(sequence) - 1
        return TokenSequence(sequence.input_ids[kept], sequence.labels[kept])


def _with_the_shorter_cut(texts: list[str], tokens: Any, most: int) -> list[str]:
    """Truncation joins each piece that it cuts off one text with each of the other's, which can take gigabytes."""
    owners = tokens.sequence_ids()
    shorter = min((0, 1), key=owners.count)
    if owners.count(shorter) <= most:
        return texts
    end = tokens.token_to_chars(owners.index(shorter) + most).start
    return [text[:end] if number == shorter else text for number, text in enumerate(texts)]


def _typed(ids: list[int] | np.ndarray, types: list[int] | None = None) -> TokenSequence:
    return TokenSequence(np.array(ids, np.int32), np.array(types or [0] * len(ids), np.int32))
