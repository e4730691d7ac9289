"""An Excel workbook gives its values as the sheet shows them."""

import datetime

import openpyxl
import pytest

from llmft import ConfigError
from llmft.data.read.files import read_records
from llmft.data.read.lines import Reading
from llmft.data.read.values import RowError
from llmft.data.shape.keys import parse_row
from llmft.data.shape.rows import KEYS, PromptRow

EVENING = datetime.datetime(2024, 1, 5, 18, 7, 9)


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    book.active.append(["prompt", "response", "other"])
    return book


@pytest.fixture
def rows(book, tmp_path):
    def rows():
        book.save(tmp_path / "rows.xlsx")
        return [parse_row(record, {}) for _, record in read_records(tmp_path / "rows.xlsx", Reading(KEYS))]

    return rows


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        ("007", "General", "007"),
        (12, "General", "12"),
        (0.1 + 0.2, "General", "0.3"),
        (True, "General", "TRUE"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (2.675, "0.00", "2.68"),
        (0.256, "0.0%", "25.6%"),
        (-1234567.5, '"$"#,##0.00', "-$1,234,567.50"),
        (-3, "#,##0_);[Red](#,##0)", "(3)"),
        (0.5, "0.0#\\ [$€-407]", "0.5 €"),
        (0, '_(* #,##0.00_);_(* \\(#,##0.00\\);_(* "-"??_);_(@_)', "-"),
        (12345, "0.00E+00", "1.23E+04"),
        (EVENING, "dd.mm.yy", "05.01.24"),
        (EVENING, "[$-409]dddd, mmm d, yyyy h:mm AM/PM;@", "Friday, Jan 5, 2024 6:07 PM"),
        (EVENING, "mm-dd-yy", "2024-01-05"),
        (EVENING.time(), "mm:ss", "07:09"),
    ],
)
def test_a_cell(value, form, shown, book, rows):
    book.active.append(["Q", value])
    book.active["B2"].number_format = form

    assert rows() == [PromptRow("Q", shown)]


def test_a_format_that_cannot_be_shown_is_refused_only_where_it_is_trained_on(book, rows):
    book.active.append(["Q", "A", 0.5])
    book.active["C2"].number_format = "# ?/?"
    assert rows() == [PromptRow("Q", "A")]

    book.active["B2"], book.active["B2"].number_format = 0.5, "# ?/?"
    with pytest.raises(RowError, match=r"cell B2 has the number format # \?/\?"):
        rows()


def test_a_formula_that_was_never_worked_out_is_not_taken_for_an_empty_answer(book, rows):
    book.active.append(["Q", "=1+1"])

    with pytest.raises(RowError, match="cell B2 has a formula and no result"):
        rows()


def test_a_title_empty_rows_and_a_sheet_of_notes_are_passed_over_and_two_sheets_of_rows_are_not(book, rows, capsys):
    for row in ([], ["Q", "A"], [], ["R", None]):
        book.active.append(row)
    book.active.insert_rows(1, 2)
    book.active["A1"] = "Our answers"
    book.create_sheet("Notes", 0).append(["Made in May"])

    with pytest.warns(UserWarning, match="row 3 is taken as the header"):
        assert rows() == [PromptRow("Q", "A"), PromptRow("R", "")]
    assert "skipping the sheet(s) Notes" in capsys.readouterr().out

    book.create_sheet("Test").append(["prompt", "response"])
    with pytest.raises(ConfigError, match="the sheets Sheet and Test all hold rows; which is meant"):
        rows()
