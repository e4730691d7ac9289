"""`hf_name`, on datasets that the tests save themselves."""

import datasets
import pytest

from llmft.config import DatasetConfig
from llmft.data.pipeline import load_dataset
from llmft.data.tokenize.samples import SampleMaker
from llmft.runtime import ConfigError
from tests.support.jobs import write_rows
from tests.support.models import CHATML, tiny_tokenizer

TOKENIZER = tiny_tokenizer(chat_template=CHATML)
TRAIN = [{"prompt": "say", "response": "007"}, {"prompt": "2024-01-02", "response": "1.50"}]
TEST = [{"prompt": "please", "response": "N/A"}]


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()


def tokens(key="train_loader.dataset", **settings):
    return load_dataset(
        SampleMaker(DatasetConfig(**settings), key, TOKENIZER, max_seq_len=64, vocab_size=999)
    ).fingerprint()


@pytest.fixture
def tokens_of(tmp_path):
    return lambda rows: tokens(path=write_rows(tmp_path / "plain.jsonl", rows))


def as_datasets():
    return datasets.DatasetDict(train=datasets.Dataset.from_list(TRAIN), test=datasets.Dataset.from_list(TEST))


def test_a_repository_of_parquet_files_gives_its_splits_and_their_slices(tokens_of):
    for split, rows in as_datasets().items():
        rows.to_parquet(f"set/{split}.parquet")

    assert tokens(hf_name="set") == tokens_of(TRAIN)
    assert tokens(hf_name="set", split="test") == tokens_of(TEST)
    assert tokens(hf_name="set", split="train[1:]") == tokens_of(TRAIN[1:])
    assert tokens(hf_name="set", hf_kwargs={"streaming": True}) == tokens_of(TRAIN)


def test_a_dataset_that_was_saved_to_disk_opens(tokens_of):
    as_datasets().save_to_disk("set")

    assert tokens(hf_name="set", split="test") == tokens(hf_name="set/test") == tokens_of(TEST)


def test_local_json_and_csv_files_keep_their_values_as_written(tokens_of, tmp_path):
    write_rows(tmp_path / "set/train.jsonl", TRAIN)
    (tmp_path / "rows.csv").write_text("prompt,response\nsay,007\n2024-01-02,1.50\n")

    assert tokens(hf_name="json", hf_kwargs={"data_dir": "set"}, split="train") == tokens_of(TRAIN)
    assert tokens(hf_name="csv", hf_kwargs={"data_files": "rows.csv"}) == tokens_of(TRAIN)


def test_evaluation_never_falls_back_to_the_training_split():
    as_datasets().save_to_disk("set")

    with pytest.raises(ConfigError, match=r"eval_loader\.dataset\.split: set has the splits train and test"):
        tokens("eval_loader.dataset", hf_name="set")


@pytest.mark.parametrize("settings", [{"hf_name": "set"}, {"hf_name": "json", "hf_kwargs": {"data_files": "no.json"}}])
def test_what_cannot_be_loaded_gets_one_message(settings):
    with pytest.raises(ConfigError, match=r"train_loader\.dataset\.hf_name: cannot load .*; check the name"):
        tokens(**settings)
