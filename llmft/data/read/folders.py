"""Finds the files that a path, a folder or a glob stands for, and says which it skips."""

import glob
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from llmft.config.run_files import is_from_a_run
from llmft.data.read.files import READERS, kind_of
from llmft.data.read.plain_text import read_plain_text
from llmft.runtime import ConfigError, listed, nearest, say

# Data that we cannot read.
_UNREADABLE = (".xls", ".ods", ".zip", ".tar", ".arrow")
_ABOUT_THE_DATA = re.compile(r"[.~]|(readme|licen[cs]e|notice)[^.]*\.(md|txt)$|dataset_infos?\.json$", re.IGNORECASE)
_FOR_TRAINING, _FOR_TESTING = {"train", "training"}, {"test", "testing", "val", "valid", "validation", "dev", "eval"}
_MOST_SKIPPED_SHOWN = 50


def find_files(pattern: str, key: str) -> list[Path]:
    """In an order that is the same everywhere."""
    if "://" in pattern:
        raise ConfigError(f"{key}: {pattern} is a URL; copy its files here, or for shards in S3 use remote.")
    path = Path(pattern).expanduser()
    try:
        if path.is_dir():
            found = sorted(_within(path, {path.resolve()}))
            files = [file for file in found if _is_data(file)]
        else:
            matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
            found = files = sorted(match for match in matches if not match.is_dir())
    except OSError as error:
        raise ConfigError(f"{key}: cannot list {error.filename} ({error.strerror}); check its permissions.") from None
    if broken := [file for file in found if not file.exists() and not _ABOUT_THE_DATA.match(file.name)]:
        raise ConfigError(f"{key}: {broken[0]} is a link to nothing; mend or remove it.")
    files = [file for file in files if file.is_file() and (file == path or not is_from_a_run(file))]
    if skipped := sorted(set(found) - set(files)):
        say(f"{key}: skipping {listed(skipped, 'and', _MOST_SKIPPED_SHOWN)}")
    _require_data(files, path, f"{key}: no data file is found at {pattern}")
    if unreadable := [file for file in files if kind_of(file) in _UNREADABLE]:
        raise ConfigError(f"{key}: {unreadable[0]} is of no kind that llmft reads; save it as {listed(READERS)}.")
    if path.is_dir():
        _require_one_split(files, path, key)
    if files != [path]:
        say(f"{key}: reading {listed(files, 'and', limit=8)}")
    prose = [file for file in files if READERS.get(kind_of(file)) is read_plain_text]
    if prose and prose != files:
        warnings.warn(
            f"{key}: {prose[0]} is trained on too, as a document. If it is no data, name a glob.", stacklevel=1
        )
    return files


def _within(folder: Path, entered: set[Path]) -> Iterator[Path]:
    """Its files, through links too. A folder that is not entered stands for all in it."""
    for path in sorted(folder.iterdir()):
        if not path.is_dir() or _ABOUT_THE_DATA.match(path.name) or is_from_a_run(path) or path.resolve() in entered:
            yield path
        else:
            entered.add(path.resolve())
            yield from _within(path, entered)


def _is_data(file: Path) -> bool:
    return kind_of(file) in (*READERS, *_UNREADABLE) and not _ABOUT_THE_DATA.match(file.name)


def _require_data(files: list[Path], path: Path, problem: str) -> None:
    if not files:
        neighbours = [file.name for file in path.parent.iterdir() if file != path] if path.parent.is_dir() else []
        close = nearest(path.name, neighbours)
        advice = f"did you mean {path.with_name(close)}?" if close else f"relative paths start at {Path.cwd()}."
        raise ConfigError(f"{problem}; {advice}")


def _require_one_split(files: list[Path], folder: Path, key: str) -> None:
    words = {file: set(re.findall("[a-z]+", str(file.relative_to(folder)).lower())) for file in files}
    testing = [file for file in files if words[file] & _FOR_TESTING]
    training = [file for file in files if words[file] & _FOR_TRAINING and file not in testing]
    if training and testing:
        raise ConfigError(
            f"{key}: {folder} holds both {training[0].relative_to(folder)} and {testing[0].relative_to(folder)}; "
            "which is meant? Name that file, or a glob for several."
        )
