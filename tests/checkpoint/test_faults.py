"""Damage, full disks, overflows and other jobs never cost a whole checkpoint."""

import datetime
import fcntl
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
from collections import Counter, OrderedDict, deque
from pathlib import Path

import composer
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import llmft
from llmft import ConfigError
from llmft.checkpoint import tree, write_shards
from llmft.checkpoint.load import Checkpoint, find_checkpoint
from llmft.checkpoint.manifest import FORMAT_VERSION, DamagedCheckpoint, entry_of
from llmft.checkpoint.read_shards import read_index
from llmft.hardware.host_memory import available_host_memory
from llmft.parallel import ranks
from llmft.runtime import RunError
from llmft.storage import lock
from llmft.storage.folders import LocalStorage
from tests.support.jobs import job_config, train
from tests.support.reference import load_plain
from tests.support.resuming import ProbedRecipe, assert_bit_equal, assert_same_records, train_until

SETTINGS = {"optimizer": {"name": "adamw", "lr": 1e-3}, "max_duration": "6ba", "save_interval": "2ba"}


@pytest.fixture(scope="module")
def stopped_run(saved_model, tmp_path_factory):
    return train_until(4, job_config(tmp_path_factory.mktemp("run"), saved_model("llama")) | SETTINGS, ranks=2)


@pytest.fixture
def config(stopped_run, saved_model, tmp_path):
    """Of a run that two ranks have saved after steps 2 and 4."""
    shutil.copytree(stopped_run.folder, tmp_path / "run")
    return job_config(tmp_path, saved_model("llama")) | SETTINGS


@pytest.fixture
def newest(config, tmp_path):
    return tmp_path / "run/checkpoints/ba4"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.sweep(ci="flip")
@pytest.mark.parametrize("damage", [flip_a_bit, truncate, Path.unlink])
def test_damage_to_any_file_is_named_and_passed_over(damage, newest):
    files = [path for path in newest.rglob("*") if path.is_file()]
    assert {"__0_0.distcp", "__1_0.distcp", ".metadata", "manifest.json", "config.json"} < {path.name for path in files}
    for path in files:
        content = path.read_bytes()
        damage(path)
        with pytest.warns(
            UserWarning, match="ba4 is damaged: " + ("" if path.name == "manifest.json" else f".*{path.name}")
        ):
            assert find_checkpoint(str(newest.parents[1]), "key").step == 2
        path.write_bytes(content)


@pytest.mark.ci
def test_a_run_goes_on_from_the_checkpoint_before_a_damaged_one(config, newest, stopped_run):
    flip_a_bit(newest / "__1_0.distcp")

    job = train_until(None, config, "save_interval=5ba", "save_num_checkpoints_to_keep=3", ranks=3)

    assert list(job.probe.examples) == [3, 4, 5, 6]
    assert_same_records(job.records[:4], stopped_run.records)
    assert job.checkpoints == ["ba2", "ba5", "ba6"]


@pytest.mark.ci
def test_a_run_with_no_whole_checkpoint_stops_and_changes_nothing(config, newest):
    truncate(newest / "__0_0.distcp")
    (newest.with_name("ba2") / "manifest.json").unlink()
    before = {path: path.read_bytes() for path in newest.parents[1].rglob("[!.]*.*")}

    with pytest.raises(ConfigError, match=r"ba2 is damaged: manifest\.json is missing\. No checkpoint in .* is whole"):
        train(config, ranks=2)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.ci
def test_a_newer_format_is_refused_and_not_passed_over(newest):
    (newest / "manifest.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))

    with pytest.raises(ConfigError, match="from a newer llmft"):
        find_checkpoint(str(newest.parents[1]), "key")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def replace_with_valid_checksum(path, content):
    path.write_bytes(content)
    manifest = json.loads(path.with_name("manifest.json").read_text())
    manifest["files"][path.name] = entry_of(path)
    path.with_name("manifest.json").write_text(json.dumps(manifest))


@pytest.mark.ci
def test_loading_runs_no_code_from_the_index(newest, tmp_path):
    replace_with_valid_checksum(newest / ".metadata", pickle.dumps(MakesFolder(tmp_path / "ran")))

    with pytest.raises(DamagedCheckpoint, match=r"it would run posix\.mkdir"):
        Checkpoint(LocalStorage(newest))
    assert not (tmp_path / "ran").exists()


@pytest.mark.ci
def test_an_entry_that_torch_would_unpickle_is_refused(newest):
    index = read_index(newest / ".metadata")
    index.state_dict_metadata["model.model.model.norm.weight"] = "bytes"
    replace_with_valid_checksum(newest / ".metadata", pickle.dumps(index))

    with pytest.raises(DamagedCheckpoint, match="lists something that is no tensor"):
        Checkpoint(LocalStorage(newest))


@pytest.mark.ci
def test_loading_runs_no_code_from_a_shard(newest, tmp_path):
    name, index = "model.model.model.norm.weight", read_index(newest / ".metadata")
    torch.save(MakesFolder(tmp_path / "ran"), tmp_path / "payload")
    place = next(place for key, place in index.storage_data.items() if key.fqn == name)
    shard, payload = newest / place.relative_path, (tmp_path / "payload").read_bytes()
    place.offset, place.length = shard.stat().st_size, len(payload)
    replace_with_valid_checksum(shard, shard.read_bytes() + payload)
    replace_with_valid_checksum(newest / ".metadata", pickle.dumps(index))

    with pytest.raises(pickle.UnpicklingError):
        Checkpoint(LocalStorage(newest)).read_into({name: torch.zeros(32)})
    assert not (tmp_path / "ran").exists()


@pytest.mark.ci
def test_torch_itself_reads_a_checkpoint(newest, stopped_run):
    tensors = {"model.model.model.embed_tokens.weight": torch.zeros(131, 32)}
    dcp.load(tensors, checkpoint_id=newest)

    assert_bit_equal(*tensors.values(), stopped_run.probe.last["model.model.embed_tokens.weight"])


class FillsTheDisk(ProbedRecipe):
    def build_callbacks(self):
        if ranks.rank() == 1:
            # Python would leave half a .pyc for later tests.
            sys.dont_write_bytecode = True
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        return super().build_callbacks()


@pytest.mark.sweep
@pytest.mark.parametrize("interval", ["5ba", "500ba"], ids=["in the background", "at the end"])
def test_a_full_disk_fails_the_save_clearly_and_harms_no_other(interval, config, newest):
    with pytest.raises(
        RunError, match=r"cannot save .*ba[56] \(File too large\); the checkpoints before it are unharmed"
    ):
        train(config, f"save_interval={interval}", "save_num_checkpoints_to_keep=1", ranks=2, recipe=FillsTheDisk)

    assert [Checkpoint(LocalStorage(path)).step for path in sorted(newest.parent.glob("ba*"))] == [2, 4]


class DiesInTheSave(ProbedRecipe):
    def build_callbacks(self):
        write_file = write_shards.write_file

        def write_and_die(*arguments):
            write_file(*arguments)
            os._exit(1)

        if ranks.rank() == 1:
            write_shards.write_file = write_and_die
        return super().build_callbacks()


@pytest.mark.sweep
def test_a_save_that_is_cut_short_is_harmless(config, newest):
    with pytest.raises((EOFError, RuntimeError)):
        train(config, "save_num_checkpoints_to_keep=1", ranks=2, recipe=DiesInTheSave)
    assert (newest.parent / ".ba6.llmft.partial/__1_0.distcp").exists()

    job = train_until(None, config)

    assert list(job.probe.examples) == [5, 6]
    assert [step["step"] for step in job.steps] == [1, 2, 3, 4, 5, 6]
    assert job.checkpoints == ["ba4", "ba6"]


class InfiniteLossLM(llmft.CausalLM):
    """With a finite gradient."""

    def loss(self, outputs, batch):
        return outputs["loss"] + (torch.inf if ranks.rank() == 1 else 0)


@pytest.mark.ci
def test_a_non_finite_loss_on_one_rank_never_reaches_the_weights(saved_model, tmp_path):
    with pytest.raises(RunError, match="step 1: the loss is not finite"):
        train(job_config(tmp_path, saved_model("llama")), f"model.name={__name__}.InfiniteLossLM", ranks=2)


@pytest.mark.sweep
@pytest.mark.parametrize(("interval", "message"), [("1ba", "so it is not saved"), ("never", "nothing is exported")])
def test_an_update_that_overflows_is_neither_saved_nor_exported(interval, message, config, newest):
    with pytest.raises(RunError, match=message):
        train(config, "optimizer={lr: 1e30, weight_decay: 1e30}", "max_duration=5ba", f"save_interval={interval}")

    assert sorted(os.listdir(newest.parent)) == ["ba2", "ba4"]
    assert not list(newest.parents[1].glob("*hf*"))


@pytest.mark.sweep
def test_a_live_job_keeps_others_out_and_a_dead_one_does_not(config, tmp_path):
    hold = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'a'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold, tmp_path / "run/.lock"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(ConfigError, match=r"another job is running in .*run \(process \d+ on "):
            train(config, ranks=2)
        other.kill()

    assert len(train(config, recipe=ChecksItsLock, ranks=2).steps) == 6


class ChecksItsLock(llmft.Recipe):
    def build_callbacks(self):
        if ranks.rank() == 1:
            with (self.folder.path / ".lock").open("a") as file, pytest.raises(BlockingIOError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return super().build_callbacks()


class OnItsOwnDisk(llmft.Recipe):
    def __init__(self, config):
        lock.SECONDS_TO_SHOW = 0.5
        disk = Path(config.train_loader.dataset.path).with_name(f"node{os.environ['NODE_RANK']}")
        disk.mkdir(exist_ok=True)
        os.chdir(disk)
        super().__init__(config)


@pytest.mark.sweep
def test_a_folder_that_the_nodes_do_not_share_is_caught_at_start_up(config, tmp_path):
    with pytest.raises(ConfigError, match=r"rank 1 on .* does not see rank 0's mine"):
        train(config, "save_folder=mine", ranks=2, ranks_per_node=1, recipe=OnItsOwnDisk)

    train(config, "save_folder=mine", "save_interval=never", ranks=2, ranks_per_node=1, recipe=OnItsOwnDisk)
    assert load_plain(tmp_path / "node0/mine/hf").config.model_type == "llama"


class Unsaveable(composer.Callback):
    def state_dict(self):
        return {"best": [object()]}


class PerRankState(torch.optim.SGD):
    def step(self, closure):
        super().step(closure)
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["mine"] = torch.zeros_like(weight.to_local())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            f"callbacks={{{__name__}.Unsaveable: {{}}}}",
            r"Unsaveable\.best\.0: a checkpoint cannot hold the type object",
        ),
        (f"optimizer.name={__name__}.PerRankState", "only one rank's would be saved"),
    ],
)
def test_state_that_would_not_come_back_is_refused_after_one_step(override, message, saved_model, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(job_config(tmp_path, saved_model("llama")), override, ranks=2)

    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 1


def test_nested_state_comes_back_from_json_as_it_was():
    state = {
        "plain": [None, True, 1, float("inf"), "text", {"$tensor": "only a key"}],
        "kinds": [(1, {2}), deque([1], 3), Counter("aab"), OrderedDict(b=1, a=2), b"\xff", Path("a"), {(1, 2): 3}],
        "times": [datetime.timedelta(microseconds=7), datetime.datetime(2020, 1, 2), composer.Time(3, "ep")],
    }
    tensors, arrays = {}, {"a.b": torch.ones(2), "a": {"b": torch.zeros(1), "c": np.arange(3, dtype=np.int16)}}

    restored, restored_arrays = tree.join(
        json.loads(json.dumps(tree.split([state, arrays], "state", tensors))), lambda found: tensors[found["$tensor"]]
    )

    assert repr(restored) == repr(state)
    assert repr(restored_arrays) == repr(arrays)


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": 1000, "memory.current": 700, "memory.stat": "inactive_file 200"}),
        (
            "3:cpu:/\n4:memory:/job/step",
            "memory/job",
            {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 200"},
        ),
    ],
)
def test_host_memory_is_what_the_jobs_cgroup_has_left(membership, folder, files, tmp_path):
    contents = {"proc/self/cgroup": membership} | {
        f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    assert available_host_memory(tmp_path) == 500
