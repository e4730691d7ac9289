"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from llmft.data.read.lines import MAX_ROW_CHARACTERS, Reading, Records, read_pieces, too_long
from llmft.data.read.values import RowError, plain_key
from llmft.runtime import ConfigError, listed

_DELIMITERS = ",;\t|"
LINES_TO_SEARCH = 20
_EXCELS_HINT = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)


def read_table(path: Path, reading: Reading) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _whole_lines(path, reading.encoding)
    top = list(itertools.islice(lines, LINES_TO_SEARCH))
    skipped, delimiter = _find_header(top, reading.headings, "\t" if ".tsv" in path.name.lower() else ",")
    if any(line.strip(f"{delimiter} \n") and not _EXCELS_HINT.fullmatch(line) for line in top[:skipped]):
        announce_title(f"{path}: line {skipped + 1}")
    # A space is part of a cell, unless the header shows that one is typed after each delimiter.
    is_spaced = any(line.count(delimiter) == line.count(f"{delimiter} ") > 0 for line in top[skipped:][:1])
    rows = _rows(itertools.chain(top[skipped:], lines), delimiter, is_spaced, path, skipped + 1)
    yield from records_of(((f"{path} line {number}", cells) for number, cells in rows), delimiter)


def announce_title(header: str) -> None:
    warnings.warn(f"{header} is taken as the header, and what stands above it as a title.", stacklevel=1)


def records_of(rows: Iterator[tuple[str, Sequence[str | RowError]]], delimiter: str) -> Records:
    """The first row is the header. A cell that cannot be read matters only if it is used."""
    header: list[str] = []
    for place, cells in rows:
        texts = [str(cell).strip() for cell in cells]
        if not header:
            header = _checked_header(texts, place)
        # Files that were joined repeat their header.
        elif any(texts) and texts != header:
            yield place, _record(header, cells, delimiter)


def _rows(
    lines: Iterator[str], delimiter: str, is_spaced: bool, path: Path, number: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of its first line."""
    taken: list[str] = []

    def noting(line: str) -> str:
        taken.append(line)
        return line

    reader, tabs = csv.reader(map(noting, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True), None
    while True:
        try:
            cells, problem = next(reader, None), ""
        except csv.Error as error:
            cells, problem = None, str(error)
        if not taken:
            return
        tabs = taken[0].count("\t") if tabs is None else tabs
        # Many programs write tabs with no quoting at all, so that a quote is just a character.
        is_unquoted = delimiter == "\t" and tabs > 0 and all(line.count("\t") == tabs for line in taken)
        if is_unquoted and (problem or len(taken) > 1):
            yield from enumerate((line.removesuffix("\n").split("\t") for line in taken), start=number)
        elif cells is not None:
            yield number, cells
        elif "field limit" in problem:
            raise too_long(f"{path} line {number}")
        else:
            raise ConfigError(
                f"{path} line {number}: a quote is not closed, or has text after it; "
                'put the cell in quotes, and double each " in it.'
            )
        number += len(taken)
        taken.clear()


def _whole_lines(path: Path, encoding: str | None) -> Iterator[str]:
    line = ""
    for number, piece in read_pieces(path, encoding):
        line += piece
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{path} line {number}")
        if line.endswith("\n"):
            yield line
            line = ""
    if line:
        yield line


def _find_header(lines: list[str], headings: Collection[str], usual_delimiter: str) -> tuple[int, str]:
    """The first row with known names, or else with several cells, that no row above it could be the header of."""
    first = next(
        (number for number, line in enumerate(lines) if line.strip() and not _EXCELS_HINT.fullmatch(line)), len(lines)
    )
    best, header = (0, False, -first, 0), (first, usual_delimiter)
    for delimiter in usual_delimiter + _DELIMITERS:
        reader, number, widest = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True), first, 0
        for cells in reader:
            names = [name for name in map(plain_key, cells) if name]
            known = len(set(names) & set(headings))
            merit = (known, not known and len(names) > 1, -number, len(names))
            if (len(names) > widest or known > 1 or widest == known == 1) and merit > best:
                best, header = merit, (number, delimiter)
            if known:
                break
            number, widest = first + reader.line_num, max(widest, len(names))
    return header


def _checked_header(cells: list[str], place: str) -> list[str]:
    header = [cell.strip('"') for cell in cells]
    names = [plain_key(name) for name in header if name]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ConfigError(f"{place}: the header names {listed(twice, 'and')} twice; rename or remove one.")
    return header


def _record(header: list[str], cells: Sequence[str | RowError], delimiter: str) -> dict[str, Any] | RowError:
    last_named = max(index for index, name in enumerate(["start", *header]) if name)
    if any(str(cell).strip() for cell in cells[last_named:]):
        fix = (
            f"put a cell that holds {delimiter!r} in double quotes, or name its column"
            if delimiter
            else "name its column"
        )
        return RowError(f"the row has {len(cells)} cells under {last_named} names; {fix}.")
    # A cell that is left out is null, and an error where the row needs it.
    record = {name: cell for name, cell in itertools.zip_longest(header, cells) if name}
    unnamed = (number for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1) if not name and cell)
    return record | {f"column {number}": cells[number - 1] for number in unnamed}
