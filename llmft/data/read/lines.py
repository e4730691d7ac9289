"""A text file's lines, whatever its compression and line ends, and what all readers share."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmft.data.read.values import RowError
from llmft.runtime import ConfigError

MAX_ROW_CHARACTERS = 2**24
CHUNK = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")
_PROSE = re.compile(r"\.(md|txt)(\.\w+)?$", re.IGNORECASE)

Records = Iterator[tuple[str, dict[str, Any] | RowError]]
"""Each with its place. A row that cannot be read, but can be passed over, stands as its error."""


@dataclass(frozen=True)
class Reading:
    headings: Collection[str]
    """The keys by which a row or a table's header is known."""
    encoding: str | None = None


def _open_zstd(path: Path, mode: str) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


def read_pieces(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each line with its number, ending in \\n. A line over `CHUNK` characters comes in several pieces."""
    with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as data:
        number, unicode_form = 1, json.detect_encoding(data.peek(4)[:4])
        # A file that says which form of Unicode it is in is believed.
        encoding = encoding if encoding and unicode_form == "utf-8" else unicode_form
        text = io.TextIOWrapper(data, encoding, "surrogateescape")
        try:
            while piece := text.readline(CHUNK):
                if "\0" in piece:
                    raise ConfigError(
                        f"{path} line {number}: there is a NUL byte; remove it, or name the file's dataset.encoding."
                    )
                if number == 1 and piece.startswith("```") and not _PROSE.search(path.name):
                    raise ConfigError(
                        f"{path} line 1: this is Markdown's code fence; remove it, and the one at the end."
                    )
                if not piece.isascii() and _UNDECODED.search(piece):
                    raise UnicodeError
                # Files that were joined keep each one's mark.
                yield number, piece.removeprefix("\ufeff")
                number += piece.endswith("\n")
        except UnicodeError:
            raise ConfigError(
                f"{path} line {number}: the text is not {encoding.upper().removesuffix('-SIG')} here; save the whole "
                "file as UTF-8, or set dataset.encoding to the Python name of the one that it is in."
            ) from None


def too_long(place: str) -> ConfigError:
    return ConfigError(
        f"{place}: the row has over {MAX_ROW_CHARACTERS:,} characters; "
        "close its quotes and brackets, or write smaller rows, one a line."
    )
