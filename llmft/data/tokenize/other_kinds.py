"""What differs for encoder-decoder and masked models on the way from a row to its examples."""

from collections.abc import Iterator

import numpy as np

from llmft.batches.sample import IGNORED, TokenSequence
from llmft.data.read.values import RowError
from llmft.data.shape.rows import PromptRow, Row, TextRow, TokenRow
from llmft.data.tokenize.prompts import prompt_ids
from llmft.data.tokenize.samples import SampleMaker
from llmft.data.tokenize.scored import EncoderScoredMaker, ScoredMaker
from llmft.data.tokenize.sequences import Encoded
from llmft.data.tokenize.summary import Summary
from llmft.kinds import MASKED, SEQ2SEQ
from llmft.kinds.masked import MASKABLE, MaskedSequence
from llmft.kinds.seq2seq import joined, source_and_target


class Seq2SeqMaker(SampleMaker):
    """`max_seq_len` holds for the source and for the target, each on its own."""

    kind = SEQ2SEQ

    @property
    def longest(self) -> int:
        return 2 * self.max_seq_len

    def _encode(self, row: Row, summary: Summary) -> Encoded:
        found = set()
        if isinstance(row, PromptRow):
            prompt, response = (
                self.encoder.text.shortened(text, self.encoder.enough) for text in (row.prompt, row.response)
            )
            source, target = (
                prompt_ids(self.encoder.tokenizer, self.kind, prompt, row.system),
                self._target_of(response),
            )
            found = self.encoder.findings([row.system, row.prompt, row.response], [row.response])
            summary.stop_token_ids.add(target[-1])
        elif isinstance(row, TokenRow) and row.labels is not row.input_ids:
            source, target = row.input_ids, list(row.labels)
        else:
            raise RowError(
                "an encoder-decoder needs a source and a target; use prompt and response, or input_ids and labels."
            )
        while target and target[-1] == IGNORED:
            target.pop()
        if not source or target[:1] == [IGNORED]:
            raise RowError(f"the source is empty or the labels start with {IGNORED}; give the target alone as labels.")
        return [joined(np.array(source, np.int32), np.array(target, np.int32))], found

    def _target_of(self, text: str) -> list[int]:
        tokenizer = self.encoder.tokenizer
        ids = tokenizer(text_target=text, verbose=False)["input_ids"]
        if tokenizer.eos_token_id is None and not ids:
            raise RowError("the answer is empty, and the tokenizer has no EOS token; remove the row.")
        return ids if tokenizer.eos_token_id in (None, *ids[-2:]) else [*ids, tokenizer.eos_token_id]

    def _is_document(self, row: Row) -> bool:
        return False

    def _length(self, sequence: TokenSequence) -> int:
        return max(map(len, source_and_target(sequence)))

    def _cut(self, sequence: TokenSequence) -> TokenSequence:
        """A source keeps its closing token. A target does not, or the model would learn to stop half-way."""
        source, target = source_and_target(sequence)
        closing = int(len(source) > self.max_seq_len and source[-1] in self._special_ids)
        source = np.concatenate([source[: self.max_seq_len - closing], source[len(source) - closing :]])
        return joined(source, target[: self.max_seq_len])


class MaskedMaker(SampleMaker):
    """Which tokens are hidden is left to each step."""

    kind = MASKED

    def _encode(self, row: Row, summary: Summary) -> Encoded:
        if isinstance(row, TokenRow) and row.labels != row.input_ids:
            return [MaskedSequence(np.array(row.input_ids, np.int32), np.array(row.labels, np.int32))], set()
        if not isinstance(row, TextRow | TokenRow):
            raise RowError("a masked model trains on text; name the key that holds it, as in columns: {text: prompt}.")
        if self.tokenizer is None or self.tokenizer.mask_token_id is None:
            raise RowError("there is no mask token to hide words with; set tokenizer.name, or give rows their labels.")
        ids = np.array(row.input_ids, np.int32) if isinstance(row, TokenRow) else self._ids_of(row.text)
        labels = np.where(np.isin(ids, self._special_ids), IGNORED, MASKABLE).astype(np.int32)
        return [MaskedSequence(ids, labels)], self.encoder.findings([row.text] if isinstance(row, TextRow) else [], [])

    def _ids_of(self, text: str) -> np.ndarray:
        opening, closing = self.encoder.own_ids
        ids = self.encoder.text.tokens(self.encoder.special.as_meant(text)).ids
        return np.concatenate([opening, ids, closing], dtype=np.int32, casting="unsafe")

    def _pieces(self, document: TokenSequence) -> Iterator[TokenSequence]:
        """Each has the document's opening and closing token."""
        opening, closing = (int(document.labels[at] == IGNORED) for at in (0, -1))
        places, room = np.arange(len(document)), max(1, self.max_seq_len - opening - closing)
        end = len(document) - closing
        inner = (places[start : min(start + room, end)] for start in range(opening, end, room))
        for part in (part for part in inner if (document.labels[part] != IGNORED).any()):
            kept = np.concatenate([places[:opening], part, places[end:]])[: self.max_seq_len]
            yield MaskedSequence(document.input_ids[kept], document.labels[kept])


MAKERS = {maker.kind: maker for maker in (SampleMaker, Seq2SeqMaker, MaskedMaker, ScoredMaker, EncoderScoredMaker)}
