"""Excel workbooks, with each value as its sheet shows it."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmft.data.read.cell_formats import as_shown
from llmft.data.read.lines import Reading, Records
from llmft.data.read.tables import LINES_TO_SEARCH, announce_title, records_of
from llmft.data.read.values import RowError, plain_key
from llmft.runtime import ConfigError, listed, say


def read_workbook(path: Path, reading: Reading) -> Records:
    import openpyxl

    with warnings.catch_warnings():
        # They are about parts that it would not write again.
        warnings.filterwarnings("ignore", module="openpyxl")
        book, formulas = (openpyxl.load_workbook(path, read_only=True, data_only=results) for results in (True, False))
    with contextlib.closing(book), contextlib.closing(formulas):
        headers = {sheet: found for sheet in book.worksheets if (found := _find_header(sheet, reading))}
        visible = [sheet for sheet in headers if sheet.sheet_state == "visible"]
        sheets = [sheet for sheet in visible if headers[sheet][0]] or visible[:1]
        if len(sheets) > 1:
            names = listed((sheet.title for sheet in sheets), "and")
            raise ConfigError(
                f"{path}: the sheets {names} all hold rows; which is meant? Save each as a file of its own."
            )
        if skipped := [sheet.title for sheet in headers if sheet not in sheets]:
            say(f"{path}: skipping the sheet(s) {listed(skipped, 'and')}")
        for sheet in sheets:
            _, header, has_title = headers[sheet]
            if has_title:
                announce_title(f"{path}: row {header}")
            yield from records_of(_rows(sheet, formulas[sheet.title], header, path), delimiter="")


def _find_header(sheet: Any, reading: Reading) -> tuple[int, int, bool] | None:
    """How many known names it has, its row, and whether anything stands above it. None for an empty sheet."""
    # Some programs write a wrong size.
    sheet.reset_dimensions()
    rows = enumerate(sheet.iter_rows(values_only=True), start=1)
    filled = ((number, names) for number, row in rows if (names := {plain_key(value) for value in row if value}))
    merits = {
        number: (len(names.intersection(reading.headings)), len(names) > 1)
        for number, names in itertools.islice(filled, LINES_TO_SEARCH)
    }
    if not merits:
        return None
    header = max(merits, key=merits.__getitem__)
    return merits[header][0], header, header > min(merits)


def _rows(sheet: Any, formulas: Any, first: int, path: Path) -> Iterator[tuple[str, list[str | RowError]]]:
    formulas.reset_dimensions()
    width = 0
    for number, pair in enumerate(
        zip(*(each.iter_rows(min_row=first) for each in (sheet, formulas)), strict=True), first
    ):
        cells, width = list(map(_cell, *pair)), width or len(pair[0])
        yield f"{path} row {number}", cells + [""] * (width - len(cells))


def _cell(result: Any, written: Any) -> str | RowError:
    if written.data_type == "f" and result.value is None and result.data_type == "n":
        return RowError(f"cell {written.coordinate} has a formula and no result; open the workbook and save it again.")
    return as_shown(result)
