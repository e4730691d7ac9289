"""JSON objects from a file: one a line, one after another, or in a list. Only one row is in memory at a time."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from llmft.data.formats.lines import MAX_ROW_CHARACTERS, read_pieces, too_long
from llmft.data.values import RowError, json_decoder, require_shallow
from llmft.errors import ConfigError

_BETWEEN_ROWS = re.compile(r"[\s,]*")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*\[(?=\s*\{)')


def read_json(path: Path, headings: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    text = _Text(path)
    text.read_on(256)
    text.skip(_BETWEEN_ROWS)
    # In JSON Lines, such a start is a row with a list in it.
    closers = ["}", "]"] if ".json" in map(str.lower, path.suffixes) and text.take(_WRAPPER) else []
    while first := text.skip(_BETWEEN_ROWS):
        if closers and first == closers[-1]:
            text.advance(1)
            closers.pop()
        elif first == "[" and not closers:
            text.advance(1)
            closers.append("]")
        elif first == "{":
            yield text.place, text.take_object()
        else:
            raise ConfigError(f'{text.place}: this is not a JSON object; write one a row, such as {{"text": "..."}}.')
    if closers:
        raise ConfigError(f"{text.place}: the file ends without its closing {closers[-1]}; it may have been cut short.")


class _Text:
    """What has been read of a file and not yet used."""

    def __init__(self, path: Path):
        self._path, self._pieces = path, read_pieces(path)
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

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._text, self._start):
            self.advance(len(match[0]))
        return match is not None

    def skip(self, pattern: re.Pattern[str]) -> str:
        """Returns the character after, or nothing at the file's end."""
        while self.take(pattern) and self._start == len(self._text) and self.read_on(1):
            pass
        return self._text[self._start : self._start + 1]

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
            except RowError as error:
                raise ConfigError(f"{self.place}: {error}") from None
            except ConfigError:
                raise
            except (RecursionError, ValueError):
                raise ConfigError(
                    f"{self.place}: the JSON is nested too deeply or holds a huge number; mend or remove the row."
                ) from None

    def _read_on_or_refuse(self, error: json.JSONDecodeError) -> None:
        # No token spans lines, so a fault with a line's end after it is not from text that is still unread.
        is_unfinished, size = "\n" not in self._text[error.pos :], len(self._text) - self._start
        lines_in = self._text.count("\n", self._start, error.pos)
        if is_unfinished and size > MAX_ROW_CHARACTERS:
            raise too_long(self.place)
        if not (is_unfinished and self.read_on(size)):
            where = f"line {self._line + lines_in}, column" if lines_in else "column"
            raise ConfigError(
                f"{self.place}: the row is not valid JSON ({error.msg.removesuffix(' at')} at {where} {error.colno}); "
                "mend it there. Text takes double quotes, and \\n for a new line."
            ) from None
