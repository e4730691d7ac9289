"""A row's whole way: read, shape, tokenize, store. The cache spares it for the very same content and settings."""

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

import tqdm

from llmft.data.read.files import kind_of, read_records
from llmft.data.read.folders import find_files
from llmft.data.read.hub_datasets import hub_source
from llmft.data.read.lines import Reading
from llmft.data.read.values import RowError, plain_key
from llmft.data.shape.rows import KEYS
from llmft.data.store.cache import Piece, cached
from llmft.data.store.dataset import Dataset, flattened
from llmft.data.tokenize.loading import whole_tokenizer
from llmft.data.tokenize.samples import SampleMaker
from llmft.data.tokenize.summary import Summary
from llmft.data.workers import map_in_order
from llmft.runtime import ConfigError, explained
from llmft.runtime.cache import cache_folder

_CHUNK_BYTES = 2**18
_LIBRARIES = ("jinja2", "pyarrow", "tokenizers", "transformers")

Records = Iterable[tuple[str, Any]]


class _Bar(tqdm.tqdm):
    # No thread, which a fork could catch holding a lock.
    monitor_interval = 0


def progress_bar(title: str, unit: str, **options: Any) -> tqdm.tqdm:
    """Where there is no terminal, only a long wait shows."""
    seconds = 0.1 if sys.stderr.isatty() else 30
    return _Bar(desc=title, unit=f" {unit}", leave=False, delay=seconds, mininterval=seconds, **options)


def load_dataset(maker: SampleMaker, workers: int | None = None) -> Dataset:
    """For a section that names a `path` or an `hf_name`. By default on every core."""
    config, source = maker.config, _source_of(maker)
    records = _records_of(source, maker) if isinstance(source, list) else source
    if isinstance(source, list) and config.preprocessing_fn is None:
        dataset = _from_files(maker, source, records, workers)
    else:
        dataset = _from_rows(maker, records, workers)
    maker.require_targets(dataset.summary, str(config.path or config.hf_name))
    return dataset


def records_of(maker: SampleMaker) -> Records:
    return _records_of(source, maker) if isinstance(source := _source_of(maker), list) else source


def _source_of(maker: SampleMaker) -> Any:
    config, key = maker.config, maker.key
    source = find_files(config.path, f"{key}.path") if config.path else hub_source(config, key)
    if config.encoding and not (isinstance(source, list) and {*map(kind_of, source)} - {".parquet", ".xlsx"}):
        raise ConfigError(f"{key}.encoding: it is for text files that llmft reads itself, and here is none; remove it.")
    return source


def _records_of(files: list[Path], maker: SampleMaker) -> Records:
    reading = Reading(
        {*KEYS, "chosen", "rejected", *maker.keys.names, *map(plain_key, maker.config.columns.values())},
        maker.config.encoding,
    )
    for file in files:
        yield from read_records(file, reading)


def _from_files(maker: SampleMaker, files: list[Path], records: Records, workers: int | None) -> Dataset:
    before = _contents(files)

    def make() -> Iterator[Piece]:
        yield from _tokenised(maker, _chunks(records), workers)
        if _contents(files) != before:
            raise ConfigError(f"{maker.key}: a file changed while it was read; run again when it is finished.")

    return cached(_cache_key(maker, before), make)


def _from_rows(maker: SampleMaker, records: Records, workers: int | None) -> Dataset:
    """Nothing says when a function or a library would give other rows, so the rows themselves are the key."""
    digest = hashlib.sha256()

    def rows() -> Records:
        for place, record in records:
            row = place, maker.row(place, record)
            digest.update(ascii(row).encode())
            yield row

    with tempfile.TemporaryFile(dir=cache_folder("tokens")) as spool:
        for chunk in _with_progress(_chunks(rows()), f"Reading {maker.key}"):
            pickle.dump(chunk, spool)
        return cached(_cache_key(maker, digest.hexdigest()), lambda: _tokenised(maker, _read(spool), workers))


def _read(spool: IO[bytes]) -> Iterator[list[bytes]]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)


def _contents(files: list[Path]) -> list[tuple[str, str]]:
    """Not their times, which a copy keeps and a quick edit may too. Messages in the cache name the paths."""
    contents = []
    for path in files:
        with explained(f"{path}: cannot be read", "check its permissions", OSError), path.open("rb") as file:
            contents.append((str(path), hashlib.file_digest(file, "sha256").hexdigest()))
    return contents


def _cache_key(maker: SampleMaker, content: Any) -> str:
    parts = [
        content,
        maker.settings(),
        maker.config.bad_rows,
        maker.config.encoding,
        whole_tokenizer(maker.tokenizer),
        _software(),
    ]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


@functools.cache
def _software() -> list[str]:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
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


def _tokenised(maker: SampleMaker, chunks: Iterator[list[bytes]], workers: int | None) -> Iterator[Piece]:
    def tokenise(chunk: list[bytes]) -> Piece:
        summary, examples = Summary(), []
        for place, record in map(pickle.loads, chunk):
            row = maker.row(place, record) if isinstance(record, dict | RowError) else record
            examples += maker.examples(place, row, summary)
        return *flattened(examples), summary

    return map_in_order(tokenise, _with_progress(chunks, f"Tokenising {maker.key}"), workers)


def _with_progress(chunks: Iterator[list[bytes]], title: str) -> Iterator[list[bytes]]:
    with progress_bar(title, "rows") as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))
