"""Tokenising once: in parallel, into a cache that is never stale and survives other jobs and kills."""

import multiprocessing
import os
import signal
import sys
import time
import types

import pytest

from llmft.config import DatasetConfig
from llmft.data import pipeline
from llmft.data.store.dataset import Dataset
from llmft.data.tokenize.samples import SampleMaker
from llmft.data.tokenize.sequences import Encoder
from llmft.runtime import ConfigError
from tests.support.jobs import write_rows
from tests.support.models import CHATML, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
ROWS = [{"prompt": f"say {number}", "response": "hello " * (number % 9), "other": "ab"} for number in range(300)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "_CHUNK_BYTES", 2000)
    return tmp_path / "cache/tokens"


@pytest.fixture
def read(cache, tmp_path):
    path, own_tokenizer = write_rows(tmp_path / "rows.jsonl", ROWS), tiny_tokenizer(chat_template=CHATML)

    def read(tokenizer=own_tokenizer, max_seq_len=64, workers=0, **settings):
        config = DatasetConfig(**{"path": path} | settings)
        return pipeline.load_dataset(
            SampleMaker(config, "data", tokenizer, max_seq_len=max_seq_len, vocab_size=999), workers
        )

    return read


@pytest.fixture
def encoded(tmp_path, monkeypatch):
    """How many rows any process has encoded."""
    tally, encode = tmp_path / "tally", Encoder.encode
    tally.touch()

    def counting(*arguments):
        with tally.open("a") as file:
            file.write(".")
        return encode(*arguments)

    monkeypatch.setattr(Encoder, "encode", counting)
    return lambda: tally.stat().st_size


def content(dataset):
    examples = [(example.input_ids.tolist(), example.labels.tolist()) for example in dataset]
    return examples, dataset.summary, dataset.fingerprint()


def test_a_second_start_tokenises_nothing_and_says_the_same(read, encoded):
    first = read(max_seq_len=24)

    assert content(read(max_seq_len=24)) == content(first)
    assert encoded() == len(ROWS)
    assert first.summary.truncated > 0
    assert first.fingerprint() == Dataset.of(first).fingerprint()


def test_workers_give_what_one_process_does(read, monkeypatch, tmp_path):
    alone = content(read())
    monkeypatch.setenv("LLMFT_CACHE", str(tmp_path / "another"))

    assert content(read(workers=3)) == alone


@pytest.mark.parametrize("workers", [0, 2])
def test_the_first_wrong_row_is_the_one_named(workers, read, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [*ROWS[:200], {"prompt": "alone"}, *ROWS[:30], {"text": None}])
    with open(path, "a") as file:
        file.write("{broken\n")

    with pytest.raises(ConfigError, match=r"rows\.jsonl line 201: "):
        read(workers=workers)


def test_an_edit_that_keeps_the_files_size_and_time_is_seen(read, tmp_path):
    before, path = read(), tmp_path / "rows.jsonl"
    times = path.stat()
    path.write_text(path.read_text().replace("say 1", "say 2"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    assert read().fingerprint() != before.fingerprint()


@pytest.mark.sweep
def test_each_setting_that_decides_the_tokens_is_seen(read):
    with_new_token = tiny_tokenizer(chat_template=CHATML)
    with_new_token.add_tokens(["say 1"])
    changes = [
        {},
        {"tokenizer": tiny_tokenizer(chat_template=CHATML.replace("\n", " "))},
        {"tokenizer": tiny_tokenizer("prefix_space", chat_template=CHATML)},
        {"tokenizer": with_new_token},
        {"max_seq_len": 24},
        {"max_seq_len": 24, "overlong": "drop"},
        {"columns": {"response": "other"}},
    ]

    assert len({read(**change).fingerprint() for change in changes}) == len(changes)


def test_a_preprocessing_function_that_gives_other_rows_is_seen(read, encoded, monkeypatch):
    module = types.SimpleNamespace(answer="ab", shorten=lambda row: row | {"response": module.answer})
    monkeypatch.setitem(sys.modules, "my_rows", module)
    first, again = (read(preprocessing_fn="my_rows:shorten") for _ in range(2))
    assert (content(again), encoded()) == (content(first), len(ROWS))

    module.answer = "please"
    assert read(preprocessing_fn="my_rows:shorten").fingerprint() != first.fingerprint()


def test_a_notice_about_the_file_is_given_from_the_cache_too(read, tmp_path):
    (tmp_path / "rows.csv").write_text("Notes\ntext,id\na,1\n")

    for _ in range(2):
        with pytest.warns(UserWarning, match="a title"):
            read(path=str(tmp_path / "rows.csv"))


def test_a_damaged_entry_is_made_again(read, cache):
    whole = content(read())
    os.truncate(next(cache.glob("*/tokens.bin")), 100)

    assert content(read()) == whole


def test_jobs_that_start_together_tokenise_once(read, encoded):
    jobs = [multiprocessing.get_context("fork").Process(target=read) for _ in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()

    assert [job.exitcode for job in jobs] == [0, 0, 0]
    assert (len(read()), encoded()) == (len(ROWS), len(ROWS))


def test_a_job_killed_while_its_workers_tokenise_leaves_nothing_behind(read, cache, monkeypatch):
    def doomed():
        job, encode = os.getpid(), Encoder.encode

        def killing(*arguments):
            if os.getpid() != job:
                os.kill(job, signal.SIGKILL)
                time.sleep(600)
            return encode(*arguments)

        Encoder.encode = killing
        read(workers=2)

    job = multiprocessing.get_context("fork").Process(target=doomed)
    job.start()
    job.join()

    assert job.exitcode == -signal.SIGKILL
    assert len(read()) == len(ROWS)
    assert len(list(cache.rglob("tokens.bin"))) == 1


def test_entries_unused_for_a_month_go_when_another_is_made(read, cache):
    read()
    [old] = cache.glob("*/tokens.bin")
    os.utime(old.parent, (0, 0))
    read(max_seq_len=24)
    read(max_seq_len=31)

    assert not old.exists()
    assert len(list(cache.glob("*/tokens.bin"))) == 2
