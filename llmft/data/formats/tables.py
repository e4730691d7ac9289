"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from llmft.console import say
from llmft.data.formats.lines import MAX_ROW_CHARACTERS, read_pieces, too_long
from llmft.data.values import plain_key
from llmft.errors import ConfigError, listed

_DELIMITERS = ",;\t|"
_LINES_TO_SEARCH = 20
_EXCELS_HINT = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)


def read_table(path: Path, headings: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """`headings` are the names by which the header is known, below any title."""
    lines = _whole_lines(path)
    top = list(itertools.islice(lines, _LINES_TO_SEARCH))
    skipped, delimiter = _find_header(top, headings, "\t" if ".tsv" in path.name.lower() else ",")
    if any(line.strip(f"{delimiter} \n") and not _EXCELS_HINT.fullmatch(line) for line in top[:skipped]):
        say(f"{path}: line {skipped + 1} is taken as the header, and what stands above it as a title.")
    # A space is part of a cell, unless the header shows that one is typed after each delimiter.
    is_spaced = any(line.count(delimiter) == line.count(f"{delimiter} ") > 0 for line in top[skipped:][:1])
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    rows = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    header: list[str] = []
    while True:
        place = f"{path} line {skipped + rows.line_num + 1}"
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            raise ConfigError(
                f"{place}: a quote is not closed, or has text after it; "
                'put the cell in quotes, and double each " in it.'
            ) from None
        if cells is None:
            return
        if not header:
            header = _checked_header(cells, place)
        # Files that were joined repeat their header.
        elif any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
            yield place, _record(header, cells, delimiter, place)


def _whole_lines(path: Path) -> Iterator[str]:
    line = ""
    for number, piece in read_pieces(path):
        line += piece
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{path} line {number}")
        if line.endswith("\n"):
            yield line
            line = ""
    if line:
        yield line


def _find_header(lines: list[str], headings: Collection[str], usual_delimiter: str) -> tuple[int, str]:
    """The first line with the most known names, or else with the most cells."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        number, delimiter = candidate
        cells = [plain_key(cell.strip().strip('"')) for cell in lines[number].split(delimiter)]
        known = len(set(cells) & set(headings))
        return known, not known and sum(map(bool, cells)) > 1, -number, len(cells)

    numbers = [number for number, line in enumerate(lines) if line.strip() and not _EXCELS_HINT.fullmatch(line)]
    candidates = itertools.product(numbers, usual_delimiter + _DELIMITERS)
    return max(candidates, key=merit, default=(len(lines), usual_delimiter))


def _checked_header(cells: list[str], place: str) -> list[str]:
    header = [cell.strip().strip('"') for cell in cells]
    names = [plain_key(name) for name in header if name]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise ConfigError(f"{place}: the header names {listed(twice, 'and')} twice; rename or remove one.")
    return header


def _record(header: list[str], cells: list[str], delimiter: str, place: str) -> dict[str, Any]:
    last_named = max(index for index, name in enumerate(["start", *header]) if name)
    if any(map(str.strip, cells[last_named:])):
        raise ConfigError(
            f"{place}: the row has {len(cells)} cells under {last_named} names; "
            f"put a cell that holds {delimiter!r} in double quotes, or name its column."
        )
    # A cell that is left out is null, and an error where the row needs it.
    return {name: cell for name, cell in itertools.zip_longest(header, cells) if name}
