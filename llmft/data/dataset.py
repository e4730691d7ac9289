"""A dataset's examples, and the account of every row that went into them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from llmft.config.components import resolve
from llmft.config.schema import DatasetConfig
from llmft.data.encode import Encoder
from llmft.data.example import IGNORED, Example
from llmft.data.files import find_files, read_records
from llmft.data.findings import Findings
from llmft.data.rows import KEYS, Row, TextRow, parse_row
from llmft.data.values import RowError, plain_key
from llmft.errors import ConfigError, first_line


@dataclass
class Dataset:
    examples: list[Example] = field(default_factory=list)
    read: int = 0
    truncated: int = 0
    split: int = 0
    held_out: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    stop_token_ids: set[int] = field(default_factory=set)
    findings: Findings = field(default_factory=Findings)

    @property
    def kept(self) -> int:
        """In rows. A document that was split is one row, and several examples."""
        return sum(not example.continues for example in self.examples)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    def lengths(self) -> np.ndarray:
        return np.array([len(example) for example in self.examples], np.int64)

    def fingerprint(self) -> str:
        """Changes with any token or label, whether a file, the tokenizer or the template changed it."""
        digest = hashlib.sha256(self.lengths().tobytes())
        for example in self.examples:
            digest.update(np.stack([example.input_ids, example.labels]).astype("<i4").tobytes())
        return digest.hexdigest()

    def describe(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        parts = [
            f"{self.read:,} rows read, {self.kept:,} kept, {self.truncated:,} truncated",
            f"{self.dropped.total():,} dropped" + (f" ({reasons})" if reasons else ""),
            f"{self.split:,} split into pieces" if self.split else "",
            f"{self.held_out:,} held out" if self.held_out else "",
        ]
        return ", ".join(filter(None, parts))


def load_dataset(
    config: DatasetConfig, key: str, tokenizer: PreTrainedTokenizerBase | None, *, max_seq_len: int, vocab_size: int
) -> Dataset:
    """Read and tokenise the dataset that the config's section `key` describes."""
    encoder = Encoder(tokenizer, config.target_responses)
    dataset, unknown_id = Dataset(), _unknown_id(tokenizer)
    preprocess = resolve(config.preprocessing_fn, f"{key}.preprocessing_fn") if config.preprocessing_fn else None
    for place, record in _records(config, key):
        try:
            row = _row(record, preprocess, config)
            example, found = encoder.encode(row)
            _check_vocabulary(example, vocab_size)
            dataset.read += 1
            dataset.findings.add(found, place)
            dataset.findings.tokens += len(example)
            dataset.findings.unknown_tokens += int(np.count_nonzero(example.input_ids == unknown_id))
            if isinstance(row, TextRow) and config.overlong == "truncate" and len(example) > max_seq_len:
                dataset.split += 1
                dataset.examples += _pieces(example, max_seq_len)
            else:
                _add(example, dataset, config.overlong, max_seq_len)
        except RowError as error:
            raise ConfigError(f"{place}: {error}") from None
    if not dataset.examples:
        fix = (
            "raise max_seq_len"
            if any("max_seq_len" in reason for reason in dataset.dropped)
            else "add rows with answers"
        )
        raise ConfigError(f"{key}: {config.path} has no target tokens: {dataset.describe()}; {fix}.")
    dataset.stop_token_ids = encoder.stop_token_ids
    return dataset


def _records(config: DatasetConfig, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in find_files(str(config.path), f"{key}.path"):
        yield from read_records(file, KEYS | set(map(plain_key, config.columns.values())))


def _row(record: dict[str, Any], preprocess: Callable[[dict[str, Any]], Any] | None, config: DatasetConfig) -> Row:
    if preprocess is None:
        return parse_row(record, config.columns)
    try:
        processed = preprocess(record)
    except Exception as error:
        raise RowError(
            f"{config.preprocessing_fn} raised {type(error).__name__}: {first_line(error)}; mend it or the row."
        ) from error
    if not isinstance(processed, Mapping):
        raise RowError(
            f"{config.preprocessing_fn} returned {type(processed).__name__}; return a dict of the row's keys."
        )
    return parse_row(processed, config.columns)


def _check_vocabulary(example: Example, vocab_size: int) -> None:
    highest = max(example.input_ids.max(initial=0), example.labels.max(initial=0))
    if highest >= vocab_size:
        raise RowError(
            f"token id {highest} is outside the model's vocabulary of {vocab_size}; use the model's own tokenizer."
        )


def _unknown_id(tokenizer: PreTrainedTokenizerBase | None) -> int:
    """-1 if there is none. Tokenizers that know every byte name their EOS or BOS in its place."""
    if tokenizer is None or tokenizer.unk_token_id in (None, tokenizer.eos_token_id, tokenizer.bos_token_id):
        return -1
    return tokenizer.unk_token_id


def _pieces(document: Example, max_seq_len: int) -> Iterator[Example]:
    """Each starts with the last token of the one before, since nothing predicts an example's first."""
    for start in range(0, len(document) - 1, max_seq_len - 1):
        labels = document.labels[start : start + max_seq_len].copy()
        labels[: int(start > 0)] = IGNORED
        yield Example(document.input_ids[start : start + max_seq_len], labels, continues=start > 0)


def _add(example: Example, dataset: Dataset, overlong: str, max_seq_len: int) -> None:
    is_overlong = len(example) > max_seq_len
    kept = (
        Example(example.input_ids[:max_seq_len].copy(), example.labels[:max_seq_len].copy()) if is_overlong else example
    )
    if not example.num_targets:
        dataset.dropped["with no target tokens"] += 1
    elif is_overlong and overlong == "error":
        raise RowError(
            f"{len(example)} tokens exceed max_seq_len of {max_seq_len}; raise it, or set overlong to truncate or drop."
        )
    elif is_overlong and overlong == "drop":
        dataset.dropped["longer than max_seq_len"] += 1
    elif not kept.num_targets:
        dataset.dropped["with no target tokens within max_seq_len"] += 1
    else:
        dataset.truncated += is_overlong
        dataset.examples.append(kept)
