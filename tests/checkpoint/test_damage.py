"""What llmft reads back is verified, and made again where it can be."""

import resource
import signal
import sys

import pytest
import yaml

from llmft import ConfigError
from llmft.runtime import RunError
from tests.support import jobs
from tests.support.jobs import job_config, token_rows, train
from tests.support.ranks import run_ranks
from tests.support.resuming import assert_same_records, resumable_config, train_until
from tests.support.shards import with_data, write_mds


@pytest.fixture
def config(saved_model, tmp_path):
    return resumable_config(tmp_path, saved_model("llama"))


def zero_the_middle(path):
    content = bytearray(path.read_bytes())
    middle = len(content) // 16 * 8
    content[middle : middle + 64] = bytes(64)
    assert content != path.read_bytes()
    path.write_bytes(content)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["tokens.bin", "entries.bin"])
def test_a_token_cache_that_was_damaged_in_place_is_built_again(name, config, tmp_path):
    unbroken, variables = train(config, f"save_folder={tmp_path / 'unbroken'}"), {"LLMFT_CACHE": tmp_path / "cache"}
    train_until(2, config, variables=variables)
    files = list(tmp_path.glob(f"cache/tokens/*/{name}"))
    assert len(files) == 2
    for file in files:
        zero_the_middle(file)

    assert_same_records(train(config, ranks=2, variables=variables).records, unbroken.records)


@pytest.mark.sweep
def test_a_shard_that_went_bad_is_fetched_again_or_else_named(config, tmp_path):
    remote = write_mds(tmp_path / "remote", token_rows(), hashes=["xxh64"])
    config = with_data(config, remote=remote, local=str(tmp_path / "local"))
    unbroken = train(config, f"save_folder={tmp_path / 'unbroken'}")
    zero_the_middle(next(tmp_path.glob("local/**/shard.00001.mds")))

    assert_same_records(train(config, ranks=2).records, unbroken.records)

    zero_the_middle(tmp_path / "remote/shard.00001.mds")
    with pytest.raises(RunError, match=r"cannot read shard 1 \(it has another checksum"):
        train(with_data(config, local=remote), f"save_folder={tmp_path / 'in place'}")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", lambda path: path.unlink()),
        ("model.safetensors", zero_the_middle),
        ("config.json", lambda path: path.write_text("")),
    ],
    ids=["gone", "zeroed", "empty"],
)
def test_a_finished_run_whose_export_is_damaged_exports_again(name, damage, config):
    file = train(config).folder / "hf" / name
    content = file.read_bytes()
    damage(file)

    assert "will be written again" in train(config, ranks=2).output
    assert file.read_bytes() == content
    assert "finished already" in train(config).output


@pytest.mark.sweep
@pytest.mark.parametrize("content", ["", '{"llmft_format": 1}'])
def test_whole_checkpoints_make_up_for_a_damaged_status(content, config, tmp_path):
    unbroken = train(config, f"save_folder={tmp_path / 'unbroken'}")
    (train_until(4, config).folder / "run.json").write_text(content)

    with pytest.raises(ConfigError, match="differs in seed"):
        train(config, "seed=1")
    job = train_until(None, config, ranks=2)

    assert list(job.probe.examples) == [5, 6, 7, 8]
    assert_same_records(job.records, unbroken.records)


def _on_a_full_disk(most_bytes, *arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    # Python would leave half a .pyc for later tests.
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    return jobs._command_here(*arguments)


@pytest.mark.sweep(ci="prepare-1000")
@pytest.mark.parametrize("most_bytes", [0, 1000])
@pytest.mark.parametrize("name", ["inspect", "prepare"])
def test_a_full_disk_gets_one_message(name, most_bytes, saved_model, tmp_path):
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(job_config(tmp_path, saved_model("llama"))))
    arguments = [name, tmp_path / "train.yaml", *["--out", tmp_path / "shards"] * (name == "prepare")]

    [result] = run_ranks(1, _on_a_full_disk, most_bytes, *arguments, variables={"LLMFT_CACHE": tmp_path / "cache"})

    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert "make room" in result.stderr
