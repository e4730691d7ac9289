"""JSON objects from a file: one a line, one after another, or in a list. Only one row is in memory at a time."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llmft.data.read.lines import MAX_ROW_CHARACTERS, Reading, Records, read_pieces, too_long
from llmft.data.read.values import RowError, json_decoder, plain_key, require_shallow
from llmft.runtime import ConfigError, listed

_BETWEEN_ROWS = re.compile(r"[\s,]*")
_OPENS_A_LIST = re.compile(r"\[\s*([{\]]|$)")


def read_json(path: Path, reading: Reading) -> Records:
    text, is_in_list, is_first = _Text(path, reading.encoding), False, True
    while first := text.skip_to_value():
        place = text.place
        try:
            if text.opens_a_list() if not is_in_list else first == "]":
                text.advance(1)
                is_in_list = not is_in_list
            elif first != "{":
                raise RowError('this is not a JSON object; write one a row, such as {"text": "..."}.')
            else:
                record = text.take_object()
                rows = _wrapped_rows(record, reading.headings) if is_first and not text.skip_to_value() else []
                yield from [(f"{path} row {at}", row) for at, row in enumerate(rows, start=1)] or [(place, record)]
        except RowError as error:
            if is_in_list:
                raise ConfigError(f"{place}: {error}") from None
            yield place, error
            text.skip_to_next_row()
        is_first = False
    if is_in_list:
        raise ConfigError(f"{text.place}: the file ends without its closing ]; it may have been cut short.")


def _wrapped_rows(whole_file: dict[str, Any], headings: Collection[str]) -> list[dict[str, Any]]:
    """The one list of rows in an object that is itself no row. A `text` beside it is its title."""

    def is_row(value: dict[str, Any]) -> bool:
        return any(plain_key(key) in headings for key in value)

    if is_row({key: value for key, value in whole_file.items() if plain_key(key) != "text"}):
        return []
    lists = {
        key: value
        for key, value in whole_file.items()
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value)
    }
    lists = {key: rows for key, rows in lists.items() if all(map(is_row, rows))} or lists
    if len(lists) > 1:
        raise RowError(f"{listed(lists, 'and')} are all lists of rows; which is meant? Save each as a file of its own.")
    return next(iter(lists.values()), [])


class _Text:
    """What has been read of a file and not yet used."""

    def __init__(self, path: Path, encoding: str | None):
        self._path, self._pieces = path, read_pieces(path, encoding)
        self._text, self._start, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path} line {self._line}"

    def read_on(self, characters: int) -> bool:
        """Whether there was any more."""
        pieces, size = [self._text[self._start :]], 0
        while size < characters and (piece := next(self._pieces, None)):
            pieces.append(piece[1])
            size += len(piece[1])
        self._text, self._start = "".join(pieces), 0
        return size > 0

    def advance(self, characters: int) -> None:
        self._line += self._text.count("\n", self._start, self._start + characters)
        self._start += characters

    def skip_to_value(self) -> str:
        """Returns its first character, or nothing at the file's end."""
        while gap := _BETWEEN_ROWS.match(self._text, self._start):
            self.advance(len(gap[0]))
            if self._start < len(self._text) or not self.read_on(1):
                break
        return self._text[self._start : self._start + 1]

    def opens_a_list(self) -> bool:
        """Of rows, as far as can be seen yet."""
        return bool(_OPENS_A_LIST.match(self._text, self._start))

    def skip_to_next_row(self) -> None:
        """To the next line that starts with a brace. The inner lines of an indented row do not."""
        while (end := self._text.find("\n{", self._start)) < 0:
            self.advance(max(0, len(self._text) - self._start - 1))
            if not self.read_on(1):
                end = len(self._text) - 1
                break
        self.advance(end + 1 - self._start)

    def take_object(self) -> dict[str, Any]:
        while True:
            try:
                record, end = json_decoder.raw_decode(self._text, self._start)
                if end - self._start > MAX_ROW_CHARACTERS:
                    raise too_long(self.place)
                require_shallow(record, self._text, self._start, end)
                self.advance(end - self._start)
                return record
            except json.JSONDecodeError as error:
                self._read_on_or_refuse(error)
            except ConfigError:
                raise
            except (RecursionError, ValueError):
                raise RowError(
                    "the JSON is nested too deeply or holds a huge number; mend or remove the row."
                ) from None

    def _read_on_or_refuse(self, error: json.JSONDecodeError) -> None:
        # No token spans lines, so a fault with a line's end after it is not from text that is still unread.
        is_unfinished, size = "\n" not in self._text[error.pos :], len(self._text) - self._start
        lines_in = self._text.count("\n", self._start, error.pos)
        if is_unfinished and size > MAX_ROW_CHARACTERS:
            raise too_long(self.place)
        if not (is_unfinished and self.read_on(size)):
            where = f"line {self._line + lines_in}, column" if lines_in else "column"
            raise RowError(
                f"the row is not valid JSON ({error.msg.removesuffix(' at')} at {where} {error.colno}); "
                "mend it there. Text takes double quotes, and \\n for a new line."
            ) from None
