"""Reads and tokenises a dataset, unless the cache has it from the very same content and settings."""

import functools
import hashlib
import importlib.metadata
import json
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import rich.progress
from rich.console import Console
from transformers import PreTrainedTokenizerBase

from llmft.config.schema import DatasetConfig
from llmft.data.kinds import Kind
from llmft.data.read.files import kind_of, read_records
from llmft.data.read.folders import find_files
from llmft.data.read.hub_datasets import hub_source
from llmft.data.read.lines import Reading
from llmft.data.read.values import RowError, plain_key
from llmft.data.shape.rows import KEYS
from llmft.data.store.arrays import flattened
from llmft.data.store.cache import Piece, cache_folder, cached
from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.loading import whole_tokenizer
from llmft.data.tokenize.other_kinds import TOKENISERS
from llmft.data.tokenize.samples import Tokeniser
from llmft.data.tokenize.summary import Account
from llmft.data.workers import map_in_order, usable_cores
from llmft.runtime.errors import ConfigError

_CHUNK_BYTES = 2**18
_LIBRARIES = ("jinja2", "pyarrow", "tokenizers", "transformers")

Records = Iterable[tuple[str, Any]]


def load_dataset(
    config: DatasetConfig,
    key: str,
    tokenizer: PreTrainedTokenizerBase | None,
    *,
    max_seq_len: int,
    vocab_size: int,
    workers: int | None = None,
    kind: Kind = Kind.CAUSAL,
) -> Dataset:
    """For the config's section `key`, which names a `path` or an `hf_name`. By default on every core."""
    tokeniser = TOKENISERS[kind](config, key, tokenizer, max_seq_len=max_seq_len, vocab_size=vocab_size)
    source = find_files(config.path, f"{key}.path") if config.path else hub_source(config, key)
    if config.encoding and not (isinstance(source, list) and {*map(kind_of, source)} - {".parquet", ".xlsx"}):
        raise ConfigError(f"{key}.encoding: it is for text files that llmft reads itself, and here is none; remove it.")
    records = _records_of(source, config) if isinstance(source, list) else source
    workers = usable_cores() if workers is None else workers
    if isinstance(source, list) and config.preprocessing_fn is None:
        dataset = _from_files(tokeniser, source, records, workers)
    else:
        dataset = _from_rows(tokeniser, records, workers)
    tokeniser.require_targets(dataset.account, str(config.path or config.hf_name))
    return dataset


def _records_of(files: list[Path], config: DatasetConfig) -> Records:
    reading = Reading(KEYS | set(map(plain_key, config.columns.values())), config.encoding)
    for file in files:
        yield from read_records(file, reading)


def _from_files(tokeniser: Tokeniser, files: list[Path], records: Records, workers: int) -> Dataset:
    before = _contents(files)

    def make() -> Iterator[Piece]:
        yield from _tokenised(tokeniser, _chunks(records), workers)
        if _contents(files) != before:
            raise ConfigError(f"{tokeniser.key}: a file changed while it was read; run again when it is finished.")

    return cached(_cache_key(tokeniser, before), make)


def _from_rows(tokeniser: Tokeniser, records: Records, workers: int) -> Dataset:
    """Nothing says when a function or a library would give other rows, so the rows themselves are the key."""
    digest = hashlib.sha256()

    def rows() -> Records:
        for place, record in records:
            row = place, tokeniser.row(place, record)
            digest.update(ascii(row).encode())
            yield row

    with tempfile.TemporaryFile(dir=cache_folder("tokens")) as spool:
        for chunk in _with_progress(_chunks(rows()), f"Reading {tokeniser.key}"):
            pickle.dump(chunk, spool)
        return cached(_cache_key(tokeniser, digest.hexdigest()), lambda: _tokenised(tokeniser, _read(spool), workers))


def _read(spool: IO[bytes]) -> Iterator[list[bytes]]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)


def _contents(files: list[Path]) -> list[tuple[str, str]]:
    """Not their times, which a copy keeps and a quick edit may too. Messages in the cache name the paths."""
    contents = []
    for path in files:
        try:
            with path.open("rb") as file:
                contents.append((str(path), hashlib.file_digest(file, "sha256").hexdigest()))
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read ({error.strerror}); check its permissions.") from None
    return contents


def _cache_key(tokeniser: Tokeniser, content: Any) -> str:
    parts = [
        content,
        tokeniser.settings(),
        tokeniser.config.bad_rows,
        tokeniser.config.encoding,
        whole_tokenizer(tokeniser.tokenizer),
        _software(),
    ]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


@functools.cache
def _software() -> list[str]:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return [hashlib.sha256(sources).hexdigest(), sys.version, *map(importlib.metadata.version, _LIBRARIES)]


def _chunks(records: Records) -> Iterator[list[bytes]]:
    chunk, size = [], 0
    try:
        for record in records:
            chunk.append(pickle.dumps(record))
            if (size := size + len(chunk[-1])) >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
    except ConfigError:
        # A row before the one that cannot be read may be wrong too, and is to be named first.
        yield chunk
        raise
    yield chunk


def _tokenised(tokeniser: Tokeniser, chunks: Iterator[list[bytes]], workers: int) -> Iterator[Piece]:
    def tokenise(chunk: list[bytes]) -> Piece:
        account, examples = Account(), []
        for place, record in map(pickle.loads, chunk):
            row = tokeniser.row(place, record) if isinstance(record, dict | RowError) else record
            examples += tokeniser.examples(place, row, account)
        return *flattened(examples), account

    return map_in_order(tokenise, _with_progress(chunks, f"Tokenising {tokeniser.key}"), workers)


def _with_progress(chunks: Iterator[list[bytes]], title: str) -> Iterator[list[bytes]]:
    """A bar on a terminal, and else a line now and then. It has no thread, which a fork could catch holding a lock."""
    console = Console(stderr=True, highlight=False)
    columns = title, rich.progress.BarColumn(24), "{task.completed:,} rows", rich.progress.TimeElapsedColumn()
    bar = rich.progress.Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_interactive
    )
    with bar:
        number, next_line = bar.add_task("", total=None), 10
        [task] = bar.tasks
        for chunk in chunks:
            yield chunk
            bar.update(number, advance=len(chunk), refresh=True)
            if bar.disable and (task.elapsed or 0) > next_line:
                console.print(f"{title}: {task.completed:,} rows", markup=False)
                next_line *= 2
