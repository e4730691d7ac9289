"""A plain text file as one document, or as several if it is very long."""

import itertools
import re
from pathlib import Path

from llmft.data.read.lines import CHUNK, Reading, Records, read_pieces
from llmft.data.read.values import plain_key
from llmft.runtime import ConfigError

_JSON_ROWS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def read_plain_text(path: Path, reading: Reading) -> Records:
    lines = read_pieces(path, reading.encoding)
    top = list(itertools.islice(lines, 8))
    _require_prose(path, "".join(piece for _, piece in top), reading)
    pieces: list[str] = []
    first_line, size = 1, 0
    for number, piece in itertools.chain(top, lines):
        if size >= 2 * CHUNK or (size >= CHUNK and pieces[-1].isspace()):
            yield f"{path} line {first_line}", {"text": "".join(pieces)}
            pieces, first_line, size = [], number, 0
        pieces.append(piece)
        size += len(piece)
    yield f"{path} line {first_line}", {"text": "".join(pieces)}


def _require_prose(path: Path, start: str, reading: Reading) -> None:
    cells = re.split("[,;\t]", start.lstrip().partition("\n")[0])
    is_table = sum(plain_key(cell).strip('"') in reading.headings for cell in cells) > 1
    if is_table or _JSON_ROWS.match(start):
        what, suffix = ("a table", ".csv") if is_table else ("JSON rows", ".jsonl")
        raise ConfigError(
            f"{path}: it holds {what}, but by its name it would be trained on as one document; rename it to {suffix}."
        )
