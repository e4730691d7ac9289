"""From a record to its examples, each within `max_seq_len`, with a summary of what that took."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.batches.sample import IGNORED, Sample, TokenSequence, trained_on
from llmft.config import DatasetConfig
from llmft.config.components import resolve
from llmft.data.read.values import RowError, plain_key
from llmft.data.shape.answers import Answered, ObjectiveKeys
from llmft.data.shape.keys import parse_row
from llmft.data.shape.messages import REASONING_KEYS
from llmft.data.shape.rows import ChatRow, Row, TextRow, TokenRow
from llmft.data.tokenize.chat.template import source_of
from llmft.data.tokenize.sequences import Encoded, Encoder
from llmft.data.tokenize.summary import Summary
from llmft.kinds import CAUSAL
from llmft.runtime import ConfigError, first_line

_OF_A_MESSAGE = {"role", "content", "weight", "tool_calls", *REASONING_KEYS}

Answers = list[list[TokenSequence]]


@dataclass(frozen=True)
class BadRow:
    problem: str


class BadRowError(ConfigError):
    """One that `bad_rows: skip` would get past."""


class SampleMaker:
    """For the dataset that the config's section `key` describes."""

    kind = CAUSAL

    def __init__(
        self,
        config: DatasetConfig,
        key: str,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        max_seq_len: int,
        vocab_size: int,
        keys: ObjectiveKeys | None = None,
    ):
        if self.kind.has_encoder and config.special_tokens == "text":
            raise ConfigError(
                f"{key}.special_tokens: an encoder-decoder always takes them as tokens; remove the key, and from the "
                "rows those that are not meant so."
            )
        if self.kind.scores and config.target_responses != "all":
            raise ConfigError(f"{key}.target_responses: a model that scores reads the whole chat; remove the key.")
        self.config, self.key, self.tokenizer, self.max_seq_len = config, key, tokenizer, max_seq_len
        self._vocab_size, self.keys = vocab_size, keys or ObjectiveKeys()
        # The refusal of an overlong row gives its length.
        self.encoder = Encoder(tokenizer, config, None if config.overlong == "error" else max_seq_len)
        self._unknown_id = _unknown_id(tokenizer)
        self._special_ids = list(tokenizer.all_special_ids) if tokenizer else []
        self._ignored = {*map(plain_key, config.ignore_columns)}
        name = config.preprocessing_fn
        self._preprocess = resolve(name, f"{key}.preprocessing_fn") if name else None

    @property
    def longest(self) -> int:
        return self.max_seq_len

    def settings(self) -> list[Any]:
        """Beside the tokenizer and the preprocessing, all that decides a record's examples."""
        config = self.config
        # Stored runs have a checksum of this, from before there were these keys.
        newer = {name: getattr(config, name) for name in ("special_tokens", "whole_chats", "ignore_columns")}
        return [
            self.kind.name,
            config.columns,
            config.target_responses,
            config.overlong,
            self.longest,
            self._vocab_size,
            *(item for item in newer.items() if item[1]),
            *self.keys.settings(),
        ]

    def row(self, place: str, record: dict[str, Any] | RowError) -> Answered | BadRow:
        if isinstance(record, RowError):
            return self.bad_row(place, record)
        try:
            return self._split(record if self._preprocess is None else self._preprocessed(record))
        except RowError as error:
            return self.bad_row(place, error)

    def bad_row(self, place: str, error: RowError) -> BadRow:
        """Raises, unless such rows are to be skipped."""
        if self.config.bad_rows == "error":
            raise BadRowError(f"{place}: {error}") from None
        return BadRow(str(error))

    def examples(self, place: str, row: Answered | BadRow | Sample, summary: Summary) -> list[Sample]:
        """None for a row that is dropped, and several for a document that is split."""
        summary.read += 1
        if isinstance(row, BadRow):
            return self.skip(place, row, summary)
        rows, number = row.rows if isinstance(row, Answered) else [], row.number
        try:
            encoded = [self._encode(each, summary) for each in rows]
            answers = list(map(list, row.answers)) if isinstance(row, Sample) else [each for each, _ in encoded]
            if len(rows) > 1 and isinstance(rows[0], TextRow) and all(answers):
                answers = self._without_the_common_start(answers)
            for sequence in (sequences := list(itertools.chain(*answers))):
                self.check_vocabulary(sequence)
        except RowError as error:
            return self.skip(place, self.bad_row(place, error), summary)
        for finding in {finding for _, found in encoded for finding in found}:
            summary.findings[finding] += 1
            summary.first_places.setdefault(finding, place)
        for sequence in sequences:
            summary.tokens += len(sequence)
            summary.unknown_tokens += int(np.count_nonzero(sequence.input_ids == self._unknown_id))
        for each in rows:
            summary.unused_keys.update(each.unused, self._unused_in_messages(each))
        is_long = any(len(sequence) > self.max_seq_len and sequence.num_targets for sequence in sequences)
        if is_long and len(rows) == 1 and self._is_document(rows[0]) and self.config.overlong == "truncate":
            summary.split += 1
            return [Sample((piece,), at > 0, (), number) for at, piece in enumerate(self._pieces(sequences[0]))]
        answers = self._within_the_limit(place, answers, summary)
        if isinstance(row, Answered) and row.numbers_apart:
            return [Sample(tuple(each), at > 0, (), row.numbers_apart[at]) for at, each in enumerate(answers)]
        return [Sample.of_answers(answers, number, row.classes)] if answers else []

    def require_targets(self, summary: Summary, source: str) -> None:
        if not summary.kept:
            is_short = any("max_seq_len" in reason for reason in summary.dropped)
            fix = "raise max_seq_len" if is_short else "add rows with answers"
            if summary.bad_rows:
                fix = "mend its rows. In {}, {}".format(*next(iter(summary.bad_rows.items()))).rstrip(".")
            raise ConfigError(f"{self.key}: {source} has no target tokens: {summary.describe()}; {fix}.")

    def _split(self, record: Mapping[str, Any]) -> Answered:
        columns = self.config.columns
        if not self._ignored:
            return self.keys.split(record, columns, self._parsed)
        names = self._ignored - {*map(plain_key, columns.values())}
        ignored = {key: value for key, value in record.items() if plain_key(key) in names}
        rest = {key: value for key, value in record.items() if key not in ignored}
        return self.keys.split(rest, columns, self._parsed).beside(ignored)

    def _parsed(self, record: Mapping[str, Any], columns: Mapping[Any, str]) -> Row:
        row = parse_row(record, columns, self._ignored)
        if isinstance(row, TokenRow) and not self.kind.has_encoder and len(row.labels) != len(row.input_ids):
            counts = f"{len(row.labels)} labels for {len(row.input_ids)} input_ids"
            raise RowError(f"there are {counts}; give one label a token, unshifted.")
        return row

    def skip(self, place: str, row: BadRow, summary: Summary) -> list[Sample]:
        summary.dropped["bad"] += 1
        summary.bad_rows[place] = row.problem
        return []

    def _encode(self, row: Row, summary: Summary) -> Encoded:
        return self.encoder.encode(row, summary.stop_token_ids)

    def _is_document(self, row: Row) -> bool:
        return isinstance(row, TextRow) or (isinstance(row, TokenRow) and row.is_document)

    def _without_the_common_start(self, answers: Answers) -> Answers:
        """Of texts that come without a prompt, that is the prompt."""
        count = len(commonprefix([sequence.input_ids.tolist()[:-1] for [sequence] in answers]))
        return [[trained_on(sequence.input_ids, [slice(count, None)])] for [sequence] in answers]

    def _targets(self, sequence: TokenSequence) -> int:
        return sequence.num_targets

    def _length(self, sequence: TokenSequence) -> int:
        return len(sequence)

    def _cut(self, sequence: TokenSequence) -> TokenSequence:
        return type(sequence)(sequence.input_ids[: self.max_seq_len], sequence.labels[: self.max_seq_len])

    def _pieces(self, document: TokenSequence) -> Iterator[TokenSequence]:
        """Each starts with the last token of the one before, since nothing predicts an example's first."""
        for start in range(0, len(document) - 1, self.max_seq_len - 1):
            labels = document.labels[start : start + self.max_seq_len].copy()
            labels[: int(start > 0)] = IGNORED
            yield TokenSequence(document.input_ids[start : start + self.max_seq_len], labels)

    def _preprocessed(self, record: dict[str, Any]) -> Mapping[str, Any]:
        assert self._preprocess is not None
        name = self.config.preprocessing_fn
        try:
            processed = self._preprocess(record)
        except Exception as error:
            raise RowError(f"{name} raised {type(error).__name__}: {first_line(error)}; mend it or the row.") from error
        if not isinstance(processed, Mapping):
            raise RowError(f"{name} returned {type(processed).__name__}; return a dict of the row's keys.")
        return processed

    def check_vocabulary(self, sequence: TokenSequence) -> None:
        highest = max(sequence.input_ids.max(initial=0), sequence.labels.max(initial=0))
        if highest >= self._vocab_size:
            raise RowError(
                f"token id {highest} is outside the model's vocabulary of {self._vocab_size}; "
                "use the model's own tokenizer."
            )

    def _unused_in_messages(self, row: Row) -> set[str]:
        keys = {key for message in row.messages for key in message} - _OF_A_MESSAGE if isinstance(row, ChatRow) else ()
        return {f"a message's {key}" for key in keys if key not in source_of(self.tokenizer)}

    def _within_the_limit(self, place: str, answers: Answers, summary: Summary) -> Answers:
        """None for a row that is dropped."""
        limit, overlong = self.max_seq_len, self.config.overlong
        is_overlong = (length := max(map(self._length, itertools.chain(*answers)), default=0)) > limit
        kept = [list(filter(self._targets, map(self._cut, each))) for each in answers] if is_overlong else answers
        if not is_overlong and _are_equal(answers):
            summary.dropped["with equal answers"] += 1
        elif not all(any(map(self._targets, each)) for each in answers):
            summary.dropped["with no target tokens"] += 1
        elif is_overlong and overlong == "error":
            raise ConfigError(
                f"{place}: {length} tokens exceed max_seq_len of {limit}; "
                "raise it, or set overlong to truncate or drop."
            )
        elif is_overlong and overlong == "drop":
            summary.dropped["longer than max_seq_len"] += 1
        elif not all(kept):
            summary.dropped["with no target tokens within max_seq_len"] += 1
        elif is_overlong and _are_equal(kept):
            summary.dropped["with answers that are equal within max_seq_len"] += 1
        else:
            summary.truncated += is_overlong
            summary.split_chats += any(len(each) > 1 for each in kept)
            summary.added_tokens += sum(sum(map(len, each)) - max(map(len, each)) for each in kept)
            return kept
        return []


def _are_equal(answers: Answers) -> bool:
    return len(answers) > 1 and len({b"".join(each.input_ids.tobytes() for each in answer) for answer in answers}) == 1


def _unknown_id(tokenizer: PreTrainedTokenizerBase | None) -> int:
    """-1 if there is none. Tokenizers that know every byte name their EOS or BOS in its place."""
    if tokenizer is None or tokenizer.unk_token_id in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):
        return -1
    return tokenizer.unk_token_id
