"""MDS shards on the local disk, `llmft prepare`, and mixing."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llmft.runtime import ConfigError, RunError
from tests.support.jobs import assert_equals_plain_loop, job_config, token_rows, train, write_rows
from tests.support.models import CHATML, save_with_tokenizer, tiny_tokenizer
from tests.support.resuming import ProbedRecipe, assert_same_records, train_until
from tests.support.shards import command, inspected, with_data, write_mds
from tests.support.templates import TEMPLATES

PROMPTS = [
    {"prompt": f"say {number}", "response": ["007", "N/A", "null", "hello " * 90][number % 4]} for number in range(40)
]


@pytest.fixture
def config(saved_model, tmp_path):
    return job_config(tmp_path, saved_model("llama"))


@pytest.fixture
def chat_config(tmp_path):
    return job_config(tmp_path, save_with_tokenizer("llama", tmp_path / "model", CHATML), PROMPTS) | {"max_seq_len": 48}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.sweep(ci="None-2")
@pytest.mark.parametrize(("compression", "ranks_per_node"), [(None, 2), ("zstd", 1)])
def test_shards_equal_the_plain_loop_and_are_left_as_they_were(
    compression, ranks_per_node, config, saved_model, tmp_path
):
    shards = write_mds(tmp_path / "set/train", token_rows(), compression=compression)
    before = files_in(tmp_path / "set/train")
    job = train(
        with_data(config, local=shards.removesuffix("/train"), split="train", shuffle=False),
        ranks=2,
        ranks_per_node=ranks_per_node,
    )

    assert_equals_plain_loop(job, saved_model("llama"))
    assert files_in(tmp_path / "set/train") == before


def test_raw_rows_in_shards_give_the_files_examples(chat_config, tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["response"]}]}
        for row in PROMPTS
    ]
    as_text = write_mds(tmp_path / "text", PROMPTS, {"prompt": "str", "response": "str"})
    as_chats = write_mds(tmp_path / "chats", chats, {"messages": "json"})
    expected = inspected(chat_config)

    assert expected["truncated"] == 10
    assert inspected(with_data(chat_config, local=as_text)) == expected
    assert inspected(with_data(chat_config, local=as_chats)) == expected


@pytest.mark.parametrize("encoding", ["bytes", "ndarray:int32"])
def test_llm_foundrys_joined_tokens_are_all_trained_once(encoding, config, tmp_path):
    rows = [np.arange(3, 23, dtype=np.int64 if encoding == "bytes" else np.int32) + shift for shift in range(3)]
    samples = [{"tokens": row.tobytes() if encoding == "bytes" else row} for row in rows]
    shards = write_mds(tmp_path / "set", samples, {"tokens": encoding})
    examples = inspected(with_data(config, local=shards), "max_seq_len=12")["examples"]

    assert max(len(example["input_ids"]) for example in examples) == 12
    assert [label for example in examples for label in example["labels"][1:]] == [
        id_ for row in rows for id_ in row[1:]
    ]


def test_llm_foundrys_tokenised_turns_train_their_answers(config, tmp_path):
    turns = [{"input_ids": [5, 6], "labels": [7, 2]}, {"input_ids": [8], "labels": [9, 10, 2]}]
    shards = write_mds(tmp_path / "set", [{"turns": turns}], {"turns": "json"})

    assert inspected(with_data(config, local=shards))["examples"] == [
        {"input_ids": [5, 6, 7, 2, 8, 9, 10, 2], "labels": [-100, -100, 7, 2, -100, 9, 10, 2]}
    ]


@pytest.mark.sweep
def test_prepared_shards_train_as_their_source_does_and_keep_its_stop_token(chat_config, tmp_path):
    assert command("prepare", chat_config, "--out", tmp_path / "set", "--shard-size", "2KiB")[0] == 0
    prepared = with_data(chat_config, local=str(tmp_path / "set"), shuffle=False)
    job, source = train(prepared, ranks=2), train(chat_config, f"save_folder={tmp_path / 'source'}")

    assert len(list(tmp_path.glob("set/*.mds"))) > 3
    assert "prepared from 40 rows read, 40 kept, 10 truncated" in job.output
    assert_same_records(job.records, source.records)
    stops = json.loads((job.folder / "hf/generation_config.json").read_text())["eos_token_id"]
    assert tiny_tokenizer().convert_tokens_to_ids("<|im_end|>") in stops


def test_prepare_overwrites_nothing_and_its_shards_refuse_another_tokenizer(chat_config, tmp_path):
    tiny_tokenizer("prefix_space").save_pretrained(tmp_path / "other")
    assert [command("prepare", chat_config, "--out", tmp_path / "set")[0] for _ in range(2)] == [0, 2]

    with pytest.raises(ConfigError, match="prepared with another tokenizer"):
        train(with_data(chat_config, local=str(tmp_path / "set")), f"tokenizer.name={tmp_path / 'other'}")


@pytest.mark.sweep
def test_files_and_shards_mix_by_proportion_and_resume_on_other_ranks(config, tmp_path):
    few, many = token_rows(5, seed=1), token_rows(35, seed=2)
    streams = {
        "few": {"path": write_rows(tmp_path / "few.jsonl", few), "proportion": 3},
        "many": {"local": write_mds(tmp_path / "many", many), "proportion": 1},
    }
    config = with_data(config, streams=streams) | {"global_train_batch_size": 8}
    unbroken = train_until(None, config, f"save_folder={tmp_path / 'unbroken'}")
    train_until(2, config)
    resumed = train_until(None, config, ranks=2)

    assert_same_records(resumed.records, unbroken.records)
    is_few = [row["input_ids"] for row in few].__contains__
    assert [sum(map(is_few, step)) for step in unbroken.probe.examples.values()] == [6] * 5


def test_repeat_and_choose_count_rows_an_epoch(config, tmp_path):
    def stream(token, **weight):
        rows = [{"input_ids": [token, 3 + row]} for row in range(10)]
        return {"path": write_rows(tmp_path / f"{token}.jsonl", rows)} | weight

    streams = {"a": stream(5, repeat=2.5), "b": stream(6, choose=4), "c": stream(7)}
    examples = inspected(with_data(config, streams=streams))["examples"]

    assert Counter(example["input_ids"][0] for example in examples) == {5: 25, 6: 4, 7: 10}


class WatchesTheCache(ProbedRecipe):
    def run(self):
        from llmft.data.shards.download import ShardFiles

        sizes, fetch = [], ShardFiles._download

        def measuring(*arguments):
            fetch(*arguments)
            sizes.append(len(list((self.folder.path.parent / "cache").glob("*.mds"))))

        ShardFiles._download = measuring
        super().run()
        self.probe.most_shards = max(sizes)


@pytest.mark.sweep
def test_the_cache_stays_within_its_limit_and_two_jobs_can_name_the_same_one(config, tmp_path):
    rows = token_rows(200)
    remote = write_mds(tmp_path / "remote", rows)
    config = with_data(config, remote=remote, local=str(tmp_path / "cache"), cache_limit="48KiB")
    with ThreadPoolExecutor() as beside:
        jobs = list(
            beside.map(
                lambda name: train_until(None, config, f"save_folder={tmp_path / name}", recipe=WatchesTheCache), "ab"
            )
        )

    assert len(list(tmp_path.glob("remote/*.mds"))) > 40
    for job in jobs:
        assert job.probe.most_shards < 25
        assert sorted(ids for step in job.probe.examples.values() for ids in step) == sorted(
            row["input_ids"] for row in rows
        )


def test_a_cache_of_shards_that_were_written_anew_is_not_used(config, tmp_path):
    config = with_data(config, remote=str(tmp_path / "remote"), local=str(tmp_path / "cache"))
    for token in (5, 6):
        write_mds(tmp_path / "remote", [{"input_ids": [3, token]}], exist_ok=True)
        assert inspected(config)["examples"][0]["input_ids"] == [3, token]


def test_a_shard_that_is_not_whole_is_named_at_the_start(config, tmp_path):
    remote = write_mds(tmp_path / "remote", token_rows(60))
    os.truncate(tmp_path / "remote/shard.00005.mds", 100)

    with pytest.raises(ConfigError, match=r"remote: .*shard\.00005\.mds is missing or not whole"):
        train(with_data(config, remote=remote), ranks=2)


@pytest.mark.parametrize(
    ("rows", "columns", "settings", "message"),
    [
        ([{"question": "a"}], {"question": "str"}, {}, "local row 1: .*question"),
        ([{"input_ids": [3, 4]}], {"input_ids": "pkl"}, {}, "a column is pickled"),
        ([{"input_ids": [3]}], None, {}, "has no target tokens"),
        ([{"input_ids": [3, 4]}], None, {"split": "train"}, "cannot read its index.json"),
        ([{"input_ids": [3, 4]}], None, {"cache_limit": "1KiB", "holdout": 1}, "holdout: it works on one path"),
        (token_rows(), None, {"cache_limit": "1KiB"}, "cache_limit: it holds too few"),
    ],
)
def test_wrong_shards_are_refused_before_training(rows, columns, settings, message, config, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(with_data(config, local=write_mds(tmp_path / "set", rows, columns), **settings))


@pytest.mark.parametrize("local", ["remote/../remote", "copy"])
def test_shards_that_llmft_did_not_fetch_are_never_touched(local, config, tmp_path):
    remote = write_mds(tmp_path / "remote", token_rows(), compression="zstd")
    shutil.copytree(remote, tmp_path / "copy")
    before = files_in(tmp_path / local)

    for _ in range(2):
        assert inspected(with_data(config, remote=remote, local=str(tmp_path / local)))["kept"] == 15
    assert files_in(tmp_path / local) == before


def test_a_damaged_download_is_refused_and_not_kept(config, tmp_path):
    remote, shard = write_mds(tmp_path / "remote", token_rows(60), hashes=["sha1"]), tmp_path / "remote/shard.00009.mds"
    whole, config = shard.read_bytes(), with_data(config, remote=remote, local=str(tmp_path / "cache"))
    shard.write_bytes(whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:])

    with pytest.raises(RunError, match=r"shard\.00009\.mds has another size or checksum"):
        train(config)
    shard.write_bytes(whole)
    assert inspected(config)["kept"] == 60


def test_prepared_shards_take_their_sources_config_and_warn_of_what_cannot_apply(chat_config, tmp_path):
    chat_config["train_loader"]["dataset"]["columns"] = {"prompt": "response", "response": "prompt"}
    assert command("prepare", chat_config, "--out", tmp_path / "set")[0] == 0
    (tmp_path / "other.jinja").write_text(CHATML.replace("\n", " "))
    prepared = ["train_loader.dataset.path=null", f"train_loader.dataset.local={tmp_path / 'set'}"]
    changes = [f"tokenizer.chat_template={tmp_path / 'other.jinja'}", "train_loader.dataset.target_responses=last"]

    assert inspected(chat_config, *prepared)["examples"] == inspected(chat_config)["examples"]
    assert "prepared with" not in command("inspect", chat_config, *prepared)[2]
    warned = command("inspect", chat_config, *prepared, *changes, "max_seq_len=18")[2]
    assert all(words in warned for words in ("another chat template", "all replies as targets", "does not split"))


def test_preparing_part_of_a_stream_keeps_the_rows_of_trainings_first_epoch(config, tmp_path):
    config = with_data(config, streams={"a": {"path": write_rows(tmp_path / "a.jsonl", token_rows(50)), "choose": 7}})
    assert command("prepare", config, "--out", tmp_path / "set")[0] == 0
    examples = inspected(with_data(config, local=str(tmp_path / "set")))["examples"]

    assert sorted(example["input_ids"] for example in examples) == train_until(None, config).probe.examples[1]


@pytest.mark.sweep
def test_shards_with_no_target_are_an_error_wherever_they_are_used(config, tmp_path):
    shards = write_mds(tmp_path / "set", [{"input_ids": [3] * 40, "labels": [-100] * 40}] * 40)

    assert command("prepare", with_data(config, local=shards), "--out", tmp_path / "out")[0] == 2
    for key in ("train_loader", "eval_loader"):
        with pytest.raises(ConfigError, match=f"{key}.dataset: no row has target tokens"):
            train(with_data(config, key, local=shards), f"save_folder={tmp_path / key}")


def test_tool_calls_keep_their_own_arguments_in_shards(tmp_path):
    def row(arguments):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "say"}, call]}

    rows = list(map(row, [{"x": 1}, {"x": "noon"}, {"z": None}]))
    config = job_config(tmp_path, save_with_tokenizer("llama", tmp_path / "model", TEMPLATES["calls"][0]), rows)
    shards = write_mds(tmp_path / "set", rows, {"messages": "json"})

    assert inspected(with_data(config, local=shards)) == inspected(config)
