"""Files to records: gives each file to the reader of its kind."""

import lzma
import zipfile
import zlib
from pathlib import Path

from llmft.data.read.json_records import read_json
from llmft.data.read.lines import COMPRESSIONS, Reading, Records
from llmft.data.read.parquet import read_parquet
from llmft.data.read.plain_text import read_plain_text
from llmft.data.read.tables import read_table
from llmft.data.read.workbooks import read_workbook
from llmft.runtime import explained

READERS = {
    ".jsonl": read_json,
    ".jsonlines": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".xlsx": read_workbook,
    ".parquet": read_parquet,
    ".txt": read_plain_text,
    ".md": read_plain_text,
}
# pyarrow's errors are ValueErrors, KeyErrors and OSErrors, and those of a workbook's XML are SyntaxErrors.
_DAMAGE = (OSError, EOFError, ValueError, KeyError, SyntaxError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)


def read_records(file: Path, reading: Reading) -> Records:
    with explained(f"{file}: cannot be read", "check that it is whole, and what its name says", _DAMAGE):
        yield from READERS.get(kind_of(file), read_json)(file, reading)


def kind_of(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file).suffix.lower()
