"""From a record to its examples, each within `max_seq_len`, with an account of what that took."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.config.components import resolve
from llmft.config.schema import DatasetConfig
from llmft.data.account import Account
from llmft.data.encode import Encoder
from llmft.data.example import IGNORED, Example
from llmft.data.findings import Finding
from llmft.data.kinds import Kind
from llmft.data.rows import Row, TextRow, TokenRow, parse_row
from llmft.data.values import RowError
from llmft.errors import ConfigError, first_line


@dataclass(frozen=True)
class BadRow:
    problem: str


class BadRowError(ConfigError):
    """One that `bad_rows: skip` would get past."""


class Tokeniser:
    """For the dataset that the config's section `key` describes."""

    kind = Kind.CAUSAL

    def __init__(
        self,
        config: DatasetConfig,
        key: str,
        tokenizer: PreTrainedTokenizerBase | None,
        *,
        max_seq_len: int,
        vocab_size: int,
    ):
        self.config, self.key, self.tokenizer, self.max_seq_len = config, key, tokenizer, max_seq_len
        self._vocab_size = vocab_size
        self._encoder = Encoder(tokenizer, config.target_responses)
        self._unknown_id = _unknown_id(tokenizer)
        self._special_ids = list(tokenizer.all_special_ids) if tokenizer else []
        name = config.preprocessing_fn
        self._preprocess = resolve(name, f"{key}.preprocessing_fn") if name else None

    @property
    def longest(self) -> int:
        return self.max_seq_len

    def settings(self) -> list[Any]:
        """Beside the tokenizer and the preprocessing, all that decides a record's examples."""
        config = self.config
        return [
            self.kind.value,
            config.columns,
            config.target_responses,
            config.overlong,
            self.longest,
            self._vocab_size,
        ]

    def row(self, place: str, record: dict[str, Any]) -> Row | BadRow:
        try:
            row = parse_row(record if self._preprocess is None else self._preprocessed(record), self.config.columns)
            if isinstance(row, TokenRow) and self.kind is not Kind.SEQ2SEQ and len(row.labels) != len(row.input_ids):
                raise RowError(
                    f"there are {len(row.labels)} labels for {len(row.input_ids)} input_ids; "
                    "give one label a token, unshifted."
                )
        except RowError as error:
            return self.bad_row(place, error)
        return row

    def bad_row(self, place: str, error: RowError) -> BadRow:
        """Raises, unless such rows are to be skipped."""
        if self.config.bad_rows == "error":
            raise BadRowError(f"{place}: {error}") from None
        return BadRow(str(error))

    def examples(self, place: str, row: Row | BadRow, account: Account) -> list[Example]:
        """None for a row that is dropped, and several for a document that is split."""
        account.read += 1
        if isinstance(row, BadRow):
            return self._skip(place, row, account)
        try:
            example, found = self._encode(row, account)
            self._check_vocabulary(example)
        except RowError as error:
            return self._skip(place, self.bad_row(place, error), account)
        account.findings.add(found, place)
        account.findings.tokens += len(example)
        account.findings.unknown_tokens += int(np.count_nonzero(example.input_ids == self._unknown_id))
        is_long = len(example) > self.max_seq_len and example.num_targets
        if is_long and self._is_document(row) and self.config.overlong == "truncate":
            account.split += 1
            return list(self._pieces(example))
        return self._within_the_limit(place, example, account)

    def require_targets(self, account: Account, source: str) -> None:
        if not account.kept:
            is_short = any("max_seq_len" in reason for reason in account.dropped)
            fix = "raise max_seq_len" if is_short else "add rows with answers"
            if account.findings.bad_rows:
                fix = "mend its rows. In {}, {}".format(*next(iter(account.findings.bad_rows.items()))).rstrip(".")
            raise ConfigError(f"{self.key}: {source} has no target tokens: {account.describe()}; {fix}.")

    def _skip(self, place: str, row: BadRow, account: Account) -> list[Example]:
        account.dropped["bad"] += 1
        account.findings.bad_rows[place] = row.problem
        return []

    def _encode(self, row: Row, account: Account) -> tuple[Example, set[Finding]]:
        return self._encoder.encode(row, account.stops)

    def _is_document(self, row: Row) -> bool:
        return isinstance(row, TextRow) or (isinstance(row, TokenRow) and row.is_document)

    def _length(self, example: Example) -> int:
        return len(example)

    def _cut(self, example: Example) -> Example:
        return type(example)(example.input_ids[: self.max_seq_len], example.labels[: self.max_seq_len])

    def _pieces(self, document: Example) -> Iterator[Example]:
        """Each starts with the last token of the one before, since nothing predicts an example's first."""
        for start in range(0, len(document) - 1, self.max_seq_len - 1):
            labels = document.labels[start : start + self.max_seq_len].copy()
            labels[: int(start > 0)] = IGNORED
            yield Example(document.input_ids[start : start + self.max_seq_len], labels, continues=start > 0)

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

    def _check_vocabulary(self, example: Example) -> None:
        highest = max(example.input_ids.max(initial=0), example.labels.max(initial=0))
        if highest >= self._vocab_size:
            raise RowError(
                f"token id {highest} is outside the model's vocabulary of {self._vocab_size}; "
                "use the model's own tokenizer."
            )

    def _within_the_limit(self, place: str, example: Example, account: Account) -> list[Example]:
        limit, overlong = self.max_seq_len, self.config.overlong
        is_overlong = (length := self._length(example)) > limit
        kept = self._cut(example) if is_overlong else example
        if not example.num_targets:
            account.dropped["with no target tokens"] += 1
        elif is_overlong and overlong == "error":
            raise ConfigError(
                f"{place}: {length} tokens exceed max_seq_len of {limit}; "
                "raise it, or set overlong to truncate or drop."
            )
        elif is_overlong and overlong == "drop":
            account.dropped["longer than max_seq_len"] += 1
        elif is_overlong and not kept.num_targets:
            account.dropped["with no target tokens within max_seq_len"] += 1
        else:
            account.truncated += is_overlong
            return [kept]
        return []


def _unknown_id(tokenizer: PreTrainedTokenizerBase | None) -> int:
    """-1 if there is none. Tokenizers that know every byte name their EOS or BOS in its place."""
    if tokenizer is None or tokenizer.unk_token_id in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):
        return -1
    return tokenizer.unk_token_id
