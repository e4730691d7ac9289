"""Files to records: finds a dataset's files, and gives each to the reader of its kind."""

import glob
import lzma
import re
import warnings
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from llmft.config.run_files import is_from_a_run
from llmft.console import say
from llmft.data.formats.json_records import read_json
from llmft.data.formats.lines import COMPRESSIONS
from llmft.data.formats.parquet import read_parquet
from llmft.data.formats.plain_text import read_plain_text
from llmft.data.formats.tables import read_table
from llmft.errors import ConfigError, first_line, listed, nearest

_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".txt": read_plain_text,
    ".md": read_plain_text,
}
# Data that we cannot read. In a folder it would otherwise be left out unseen.
_UNREADABLE = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".arrow")
_ABOUT_THE_DATA = re.compile(r"[.~]|(readme|licen[cs]e|notice)[^.]*\.(md|txt)$|dataset_infos?\.json$", re.IGNORECASE)


def find_files(pattern: str, key: str) -> list[Path]:
    """The files that a path, a folder or a glob stands for, in an order that is the same everywhere."""
    path = Path(pattern).expanduser()
    if path.is_dir():
        visible = (
            file for file in path.rglob("*") if not any(map(_ABOUT_THE_DATA.match, file.relative_to(path).parts))
        )
        candidates = [file for file in visible if _kind(file) in (*_READERS, *_UNREADABLE)]
    else:
        candidates = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    files = sorted(file for file in candidates if file.is_file() and (file == path or not is_from_a_run(file)))
    if not files:
        neighbours = [file.name for file in path.parent.iterdir() if file != path] if path.parent.is_dir() else []
        close = nearest(path.name, neighbours)
        advice = f"did you mean {path.with_name(close)}?" if close else f"relative paths start at {Path.cwd()}."
        raise ConfigError(f"{key}: no data file is found at {pattern}; {advice}")
    if unreadable := [file for file in files if _kind(file) in _UNREADABLE]:
        raise ConfigError(f"{key}: {unreadable[0]} is of no kind that llmft reads; save it as {listed(_READERS)}.")
    if files != [path]:
        say(f"{key}: reading {listed(files, 'and', limit=8)}")
    prose = [file for file in files if _READERS.get(_kind(file)) is read_plain_text]
    if prose and prose != files:
        warnings.warn(
            f"{key}: {prose[0]} is trained on too, as a document. If it is no data, name a glob.", stacklevel=1
        )
    return files


def read_records(file: Path, headings: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, with its place for error messages. `headings` are the keys that a table's header may have."""
    try:
        yield from _READERS.get(_kind(file), read_json)(file, headings)
    except ConfigError:
        raise
    # pyarrow's errors are ValueErrors, KeyErrors and OSErrors.
    except (OSError, EOFError, ValueError, KeyError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ConfigError(
            f"{file}: cannot be read ({cause}); check that it is whole, and what its name says."
        ) from None


def _kind(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file).suffix.lower()
