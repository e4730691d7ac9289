"""Files to records: finds a dataset's files and reads them, keeping each record's place."""

import codecs
import glob
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmft.errors import ConfigError, nearest

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_OTHER_SUFFIXES = (".csv", ".tsv", ".parquet", ".txt", ".xlsx", ".gz", ".bz2", ".xz", ".zst", ".zip")


def find_files(pattern: str, key: str) -> list[Path]:
    """The files that a path, a folder or a glob stands for, in an order that is the same everywhere."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        candidates = [
            file for file in path.iterdir() if file.suffix.lower() in (*_JSONL_SUFFIXES, *_OTHER_SUFFIXES, ".json")
        ]
        candidates = [file for file in candidates if not file.name.startswith(".")]
    else:
        candidates = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    files = sorted(file for file in candidates if file.is_file())
    if not files:
        neighbours = [file.name for file in path.parent.iterdir() if file != path] if path.parent.is_dir() else []
        close = nearest(path.name, neighbours)
        advice = f"did you mean {path.with_name(close)}?" if close else f"relative paths start at {Path.cwd()}."
        raise ConfigError(f"{key}: no data file is found at {pattern}; {advice}")
    for file in files:
        if file.suffix.lower() in _OTHER_SUFFIXES:
            raise ConfigError(
                f"{key}: {file} is of a kind that is not supported yet; use JSONL, one JSON object a line."
            )
    return files


def read_records(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, with its place for error messages."""
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                line = line.removeprefix(codecs.BOM_UTF8)
                if line.strip():
                    place = f"{file} line {number}"
                    yield place, _parse(line, place)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}; make the file readable.") from None


def _parse(line: bytes, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line.decode("utf-8"))
    except UnicodeDecodeError:
        raise ConfigError(f"{place}: the text is not UTF-8; save the file with that encoding.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{place}: not valid JSON ({error.msg.removesuffix(' at')} at column {error.pos + 1}); "
            "write one whole JSON object a line."
        ) from None
    except (RecursionError, ValueError):
        raise ConfigError(
            f"{place}: the JSON is nested too deeply or holds a huge number; mend or remove the row."
        ) from None
    if not isinstance(record, dict):
        raise ConfigError(f'{place}: the line is not a JSON object; write one a line, such as {{"text": "..."}}.')
    return record
