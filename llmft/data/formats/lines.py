"""A text file's lines, whatever its compression, encoding and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llmft.errors import ConfigError

MAX_ROW_CHARACTERS = 2**24
CHUNK = 2**20
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


def _open_zstd(path: Path, mode: str) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


def read_pieces(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, ending in \\n. A line over `CHUNK` characters comes in several pieces."""
    encoding, number = _encoding(path), 1
    with _opened(path, encoding) as text:
        try:
            while piece := text.readline(CHUNK):
                if "\0" in piece:
                    raise ConfigError(f"{path} line {number}: there is a NUL byte; remove it, or name a text file.")
                if not piece.isascii() and _UNDECODED.search(piece):
                    raise UnicodeError
                # Files that were joined keep each one's mark.
                yield number, piece.removeprefix("\ufeff")
                number += piece.endswith("\n")
        except UnicodeError:
            raise ConfigError(
                f"{path} line {number}: the text is not UTF-8 here, or mixes encodings; save the whole file as UTF-8."
            ) from None


def too_long(place: str) -> ConfigError:
    return ConfigError(
        f"{place}: the row has over {MAX_ROW_CHARACTERS:,} characters; "
        "close its quotes and brackets, or write smaller rows, one a line."
    )


@contextlib.contextmanager
def _opened(path: Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as data:
        yield io.TextIOWrapper(data, encoding, "surrogateescape")


def _encoding(path: Path) -> str:
    with _opened(path, "ascii") as text:
        start = bytes(text.buffer.read(4))
    if marked := [encoding for mark, encoding in _MARKS.items() if start.startswith(mark)]:
        return marked[0]
    if len(start) == 4 and start.count(0) == 2 and start[0::2].count(0) != 1:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    is_utf8 = True
    with _opened(path, "utf-8") as text:
        while chunk := text.read(CHUNK):
            if not chunk.isascii():
                # Real UTF-8 beside stray bytes is a broken file, which Windows-1252 would garble.
                if _BEYOND_ASCII.search(chunk):
                    return "utf-8"
                is_utf8 = False
    if not is_utf8:
        warnings.warn(
            f"{path} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8.", stacklevel=1
        )
    return "utf-8" if is_utf8 else "cp1252"
