"""A plain text file as one document, or as several if it is too long to tokenise at once."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from llmft.data.formats.lines import CHUNK, read_pieces


def read_plain_text(path: Path, headings: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    pieces: list[str] = []
    first_line, size = 1, 0
    for number, piece in read_pieces(path):
        if size >= 2 * CHUNK or (size >= CHUNK and pieces[-1].isspace()):
            yield f"{path} line {first_line}", {"text": "".join(pieces)}
            pieces, first_line, size = [], number, 0
        pieces.append(piece)
        size += len(piece)
    yield f"{path} line {first_line}", {"text": "".join(pieces)}
