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
from llmft.data.read import lines
from llmft.data.read.files import read_records
from llmft.data.read.folders import find_files
from llmft.data.read.values import RowError
from llmft.data.shape.keys import parse_row
from llmft.data.shape.rows import KEYS, PromptRow

PAIRS = [("agent?", "007"), ("size, in m", "1.50"), ('say "café"\nnow', "N/A"), ("when; where", "2024-01-05")]
RECORDS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
CSV = 'prompt,response\nagent?,007\n"size, in m",1.50\n"say ""café""\nnow",N/A\nwhen; where,2024-01-05\n'
SEMICOLONS = 'prompt;response\nagent?;007\nsize, in m;1.50\n"say ""café""\nnow";N/A\n"when; where";2024-01-05\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None, **columns):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        [file] = find_files(str(tmp_path / name), "path")
        records = list(read_records(file, lines.Reading(KEYS | set(columns.values()), encoding)))
        for place, error in records:
            if isinstance(error, RowError):
                raise ConfigError(f"{place}: {error}")
        return [parse_row(record, columns) for _, record in records]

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
    "titled.json": json.dumps({"text": "My set", "data": RECORDS}),
    "wide.jsonl": JSONL.encode("utf-32"),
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


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "café"), ("cp1251", "чай"), ("shift_jis", "お茶")])
def test_an_encoding_other_than_unicodes_must_be_named(encoding, word, read):
    content = f"prompt,response\na,b\nc,{word}\n"

    with pytest.raises(ConfigError, match=r"rows\.csv line 3: the text is not UTF-8 .*dataset\.encoding"):
        read("rows.csv", content.encode(encoding))
    for saved_as in (encoding, "utf-8-sig", "utf-16"):
        assert read("rows.csv", content.encode(saved_as), encoding) == [PromptRow("a", "b"), PromptRow("c", word)]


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

    assert [list(record.values()) for _, record in read_records(tmp_path / name, lines.Reading(KEYS))] == cells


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


def test_parquets_json_values_are_decoded_at_any_depth(tmp_path):
    import datasets

    question = {"role": "user", "content": [{"type": "text", "text": "Two teas"}]}
    answer = {"role": "assistant", "content": 'Café\n"ok"'}
    row = {"messages": [question, answer], "calls": [{"at": None}, "7"], "note": "{}", "gap": None}
    json_value, text = datasets.Json(), datasets.Value("string")
    features = {"messages": datasets.List({"role": text, "content": json_value}), "calls": datasets.List(json_value)}
    written = row | {"messages": [each | {"content": json.dumps(each["content"])} for each in row["messages"]]}
    written |= {"calls": list(map(json.dumps, row["calls"]))}
    features = datasets.Features(features | {"note": text, "gap": json_value})
    datasets.Dataset.from_list([written], features).to_parquet(tmp_path / "a.parquet")

    assert [record for _, record in read_records(tmp_path / "a.parquet", lines.Reading(KEYS))] == [row]


def test_a_wrong_json_value_in_parquet_matters_only_where_it_is_used(read, tmp_path):
    columns = {"prompt": ["a"], "response": ["b"], "meta": pyarrow.array(["{"], pyarrow.json_())}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "table")
    content = (tmp_path / "table").read_bytes()

    assert read("a.parquet", content) == [PromptRow("a", "b")]
    with pytest.raises(RowError, match=r"meta is .* not valid JSON"):
        read("b.parquet", content, response="meta")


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
        ("a.xlsx", "", "cannot be read"),
        ("a.xls", "", "is of no kind that llmft reads"),
        ("a.txt", JSONL, "holds JSON rows, .* rename it to .jsonl"),
        ("a.txt", json.dumps(RECORDS, indent=2), "holds JSON rows"),
        ("a.txt", "prompt\tresponse\na\tb\n".encode("utf-16"), "holds a table"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "train and test are all lists of rows"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_named_with_its_line(name, content, message, read):
    with pytest.raises(ConfigError, match=f"{name}.*{message}"):
        read(name, content)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_folder_is_its_data_files_at_any_depth_and_through_links_and_lists_what_it_skips(tmp_path, capsys):
    read, folder = ["1.jsonl.gz", "b/2.csv", "more.jsonlines", "notice.json"], tmp_path / "data"
    skipped = ["README.md", "notice-2024.txt", "part.jsonl.1", "~$lock.xlsx", "picture.png"]
    touch(folder, *read, *skipped, ".hidden/3.json", "../elsewhere/4.json")
    (folder / "x").symlink_to(tmp_path / "elsewhere")
    (folder / "b/loop").symlink_to(folder)

    assert find_files(str(folder), "path") == [folder / name for name in [*read, "x/4.json"]]
    said = capsys.readouterr().out.splitlines()[0]
    assert [name for name in [*skipped, ".hidden", "b/loop"] if str(folder / name) not in said] == []


@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_a_broken_link_is_an_error(pattern, tmp_path):
    touch(tmp_path, "a.jsonl")
    (tmp_path / "b.jsonl").symlink_to(tmp_path / "gone")

    with pytest.raises(ConfigError, match=r"b\.jsonl is a link to nothing"):
        find_files(str(tmp_path / pattern), "path")


@pytest.mark.parametrize("names", [("train.jsonl", "test.jsonl"), ("train/0.csv", "Validation-00.parquet")])
def test_a_folder_of_several_splits_is_asked_which_is_meant(names, tmp_path):
    touch(tmp_path, *names)

    with pytest.raises(ConfigError, match=f"holds both {names[0]} and {names[1]}; which is meant"):
        find_files(str(tmp_path), "path")
    assert len(find_files(str(tmp_path / "**/*.*"), "path")) == 2


@pytest.mark.parametrize(("name", "content"), [("rows.csv", CSV), ("rows.jsonl", JSONL)])
def test_a_code_fence_that_was_pasted_with_the_rows_is_named(name, content, read):
    with pytest.raises(ConfigError, match="line 1: this is Markdown's code fence"):
        read(name, f"```{name[5:]}\n{content}```\n")
