"""Files as people save them give the clean file's rows, or an error with the place."""

import bz2
import datetime
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from llmft import ConfigError
from llmft.data.files import find_files, read_records
from llmft.data.formats import lines
from llmft.data.rows import KEYS, PromptRow, parse_row

PAIRS = [("agent?", "007"), ("size, in m", "1.50"), ('say "café"\nnow', "N/A"), ("when; where", "2024-01-05")]
RECORDS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
CSV = 'prompt,response\nagent?,007\n"size, in m",1.50\n"say ""café""\nnow",N/A\nwhen; where,2024-01-05\n'
SEMICOLONS = 'prompt;response\nagent?;007\nsize, in m;1.50\n"say ""café""\nnow";N/A\n"when; where";2024-01-05\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **columns):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        [file] = find_files(str(tmp_path / name), "path")
        return [parse_row(record, columns) for _, record in read_records(file, KEYS | set(columns.values()))]

    return read


VARIANTS = {
    "plain.csv": CSV,
    "excel.csv": SEMICOLONS.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Answers, by prompt;\nExported today;\n;\n" + SEMICOLONS + ";\n\n",
    "typed.CSV": CSV.replace("prompt,response", " Prompt , RESPONSE ,").replace("007\n", "007,\n\n").rstrip(),
    "spaced.csv": SEMICOLONS.replace(";", "; ").replace("when; ", "when;"),
    "joined.csv": CSV.replace("007\n", "007\n\ufeffprompt,response\n"),
    "unicode text.tsv": SEMICOLONS.replace(";", "\t").replace("when\t", "when;").encode("utf-16"),
    "no mark.jsonl": JSONL.encode("utf-16-le"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "commas.jsonl": JSONL.replace("\n", ",\r\n\r\n"),
    "lines.json": JSONL.replace("{", '{"examples": [{"text": "other"}], '),
    "no suffix": JSONL,
    "list.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "rows.jsonl.gz": gzip.compress(JSONL.encode()),
    "rows.csv.bz2": bz2.compress(CSV.encode()),
    "rows.json.xz": lzma.compress(json.dumps(RECORDS).encode()),
    "rows.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
}


@pytest.mark.filterwarnings("error", "ignore:.*taken as the header")
@pytest.mark.parametrize("piece", [7, lines.CHUNK])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_rows_as_written(name, piece, read, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK", piece)

    assert read(name, VARIANTS[name]) == [PromptRow(*pair) for pair in PAIRS]


def test_windows_1252_is_read_with_a_notice(read):
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read("rows.csv", CSV.encode("cp1252")) == [PromptRow(*pair) for pair in PAIRS]


def test_columns_name_a_tables_header_in_any_case(read):
    assert read("rows.csv", "Our quiz\nID,Question,Answer\n1,a,b\n", prompt="question", response="answer") == [
        PromptRow("a", "b")
    ]


@pytest.mark.parametrize(
    ("name", "content", "cells"),
    [
        ("a.csv", 'text\none\n"has\nid,text,labels\nin it"\n', [["one"], ["has\nid,text,labels\nin it"]]),
        ("a.csv", "question,answer\na,b\nc,output\n", [["a", "b"], ["c", "output"]]),
        ("a.tsv", 'prompt\tresponse\n"Emma" by?\ta\n"b\tc\nd\t5"\n', [['"Emma" by?', "a"], ['"b', "c"], ["d", '5"']]),
    ],
)
def test_no_cell_is_taken_for_a_header_or_an_opening_quote(name, content, cells, tmp_path):
    (tmp_path / name).write_text(content)

    assert [list(record.values()) for _, record in read_records(tmp_path / name, KEYS)] == cells


def test_parquet_adds_no_arguments_and_keeps_dates(read, tmp_path):
    def chat(arguments):
        return {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]}

    def parquet(rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "table")
        return (tmp_path / "table").read_bytes()

    rows = read("calls.parquet", parquet([chat({"x": 1}), chat({"city": "A"})]))

    assert [row.messages[0]["tool_calls"][0]["function"]["arguments"] for row in rows] == [{"x": 1}, {"city": "A"}]
    assert read("dates.parquet", parquet([{"prompt": "a", "response": datetime.date(2024, 1, 5)}])) == [
        PromptRow("a", "2024-01-05")
    ]


def test_parquet_may_hold_floats_and_nanoseconds(read, tmp_path):
    columns = {"prompt": ["a"], "response": [1.5], "time": pyarrow.array([1], pyarrow.timestamp("ns"))}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "table")

    assert read("a.parquet", (tmp_path / "table").read_bytes()) == [PromptRow("a", "1.5")]


def test_plain_text_is_one_document_until_it_is_huge(read):
    paragraph = "word " * 1000 + "\n\n"

    assert [row.text for row in read("short.txt", "one\r\n\r\ntwo")] == ["one\n\ntwo"]
    assert [row.text for row in read("long.txt", paragraph * 300)] == [paragraph * 210, paragraph * 90]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,response\n\na, b,c\n", "line 3: the row has 3 cells under 2 names"),
        ("a.csv", 'prompt,response\na,b\n"a,b\nc,d\n', "line 3: a quote is not closed"),
        ("a.csv", "prompt,Prompt,response\n", "line 1: the header names prompt twice"),
        ("a.json", '[\n{"text": "a"},\n{\n"text": \'b\'\n}]', r"line 3: the row is not valid JSON .* line 4, column 9"),
        ("a.json", '[{"text": "a"},\n', "ends without its closing ]"),
        ("a.jsonl", '{"text": "a"\n{"text": "b"}\n', "line 1: the row is not valid JSON"),
        ("a.jsonl", '{"text": "' + "a" * 2**25, "line 1: the row has over 16,777,216 characters"),
        ("a.csv", 'text\n"' + ("a" * 1023 + "\n") * 2**15, "line 2: the row has over"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cannot be read"),
        ("a.parquet", JSONL, "cannot be read"),
        ("a.xlsx", "", "is of no kind that llmft reads"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_named_with_its_line(name, content, message, read):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_folder_is_its_data_files_at_any_depth(tmp_path):
    for name in ("b/2.csv", "1.jsonl.gz", "notice.json", "README.md", ".hidden/3.json", "~$lock.xlsx", "picture.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    assert find_files(str(tmp_path), "path") == [
        tmp_path / "1.jsonl.gz",
        tmp_path / "b/2.csv",
        tmp_path / "notice.json",
    ]
