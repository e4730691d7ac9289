"""`save_folder: s3://...`, against a server on loopback."""

import contextlib
import json
import os
import signal
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import botocore.exceptions
import botocore.stub
import composer
import pytest

from llmft import ConfigError
from llmft.checkpoint.load import Checkpoint
from llmft.runtime import RunError
from llmft.storage import lease, s3
from tests.support.jobs import command, export, job_config, train
from tests.support.network import wait_for
from tests.support.reference import load_plain
from tests.support.resuming import ProbedRecipe, assert_bit_equal, assert_same_records, train_until
from tests.support.talking import talking_config

pytest.importorskip("moto")

from tests.support.s3 import BUCKET, Relay, client_for, s3_server


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


class Remote:
    """A run's folder on the server. Each job on it gets an empty disk."""

    def __init__(self, port, config, tmp_path):
        self.port, self.prefix, self.tmp_path = port, f"team/run {uuid.uuid4().hex}", tmp_path
        self.client = client_for(port)
        self.config = config | {"save_folder": f"s3://{BUCKET}/{self.prefix}"}

    def variables(self, port=None):
        disk = tempfile.mkdtemp(dir=self.tmp_path)
        return {"S3_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}", "TMPDIR": disk, "HOME": disk}

    def train_until(self, step, *overrides, port=None, **placement):
        return train_until(step, self.config, *overrides, variables=self.variables(port), **placement)

    def names(self):
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.prefix}/")["Contents"]
        return [entry["Key"].removeprefix(f"{self.prefix}/") for entry in found]

    def checkpoints(self):
        return sorted({name.split("/")[1] for name in self.names() if name.startswith("checkpoints/")})

    def read(self, name):
        return self.client.get_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}")["Body"].read()

    def write(self, name, content):
        self.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}", Body=content)

    def records(self):
        return [json.loads(line) for line in self.read("metrics.jsonl").splitlines()]


@pytest.fixture
def config(saved_model, tmp_path):
    settings = {"optimizer": {"name": "adamw", "lr": 1e-3}, "max_duration": "6ba", "save_interval": "2ba"}
    return job_config(tmp_path, saved_model("llama")) | settings


@pytest.fixture
def remote(port, config, tmp_path):
    return Remote(port, config, tmp_path)


@pytest.mark.sweep
def test_a_node_with_an_empty_disk_resumes_on_another_world_size(remote, config, tmp_path):
    first = remote.train_until(3, ranks=2)
    second = remote.train_until(None, ranks=3)

    assert_bit_equal(second.probe.first, first.probe.last)
    assert_same_records(remote.records(), train(config).records)
    assert remote.checkpoints() == ["ba4", "ba6"]
    assert remote.train_until(None).fast_paths is None

    assert export(remote.config["save_folder"], "--out", tmp_path / "out", variables=remote.variables()) == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == remote.read("hf/model.safetensors")
    assert_bit_equal(load_plain(tmp_path / "out").model.norm.weight, second.probe.last["model.model.norm.weight"])


class ImpatientAtFirst(ProbedRecipe):
    def __init__(self, config, stop_after):
        s3.PATIENCE_AT_FIRST = 1
        super().__init__(config, stop_after)


@pytest.mark.sweep
def test_an_upload_outlasts_a_server_that_goes_away(remote, port):
    with contextlib.closing(Relay(port, b"ba2/__1_0.distcp", seconds=5)) as relay:
        first = remote.train_until(2, ranks=2, port=relay.port, recipe=ImpatientAtFirst)

    assert relay.outages == 1
    assert_bit_equal(remote.train_until(3).probe.first, first.probe.last)


class GivesUpSoon(ImpatientAtFirst):
    def __init__(self, config, stop_after):
        s3.PATIENCE_LATER = 1
        super().__init__(config, stop_after)


@pytest.mark.sweep
def test_a_checkpoint_counts_only_with_its_mark_and_only_if_whole(remote):
    remote.train_until(4)
    remote.write("checkpoints/ba5/__0_0.distcp", b"an upload that was cut short")
    remote.write("checkpoints/ba4/__0_0.distcp", remote.read("checkpoints/ba4/__0_0.distcp")[:-1] + b"!")

    job = remote.train_until(None, "save_interval=500ba", ranks=2)

    assert list(job.probe.examples) == [3, 4, 5, 6]
    assert remote.checkpoints() == ["ba2", "ba6"]


@pytest.mark.sweep
def test_a_server_that_stays_away_fails_the_save_and_leaves_no_mark(remote, port):
    with (
        contextlib.closing(Relay(port, b"ba4/state.json", seconds=600)) as relay,
        pytest.raises(RuntimeError, match=r"cannot save s3://.*ba4 \(Could not connect"),
    ):
        remote.train_until(None, "save_num_checkpoints_to_keep=1", port=relay.port, recipe=GivesUpSoon)

    assert [name for name in remote.names() if name.endswith("manifest.json")] == ["checkpoints/ba2/manifest.json"]


@pytest.mark.sweep
def test_a_store_that_cannot_be_used_is_said_at_start_up(remote):
    with pytest.raises(ConfigError, match=r"cannot use s3://absent/run \(.*NoSuchBucket.*check the bucket's name"):
        remote.train_until(None, "save_folder=s3://absent/run", ranks=2)
    with pytest.raises(ConfigError, match=r"Could not connect.*S3_ENDPOINT_URL"):
        remote.train_until(None, port=9, recipe=GivesUpSoon)


def test_a_refusal_to_read_is_not_taken_for_damage(remote, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{remote.port}")
    storage = s3.S3Storage.from_url(remote.config["save_folder"])

    with botocore.stub.Stubber(storage.bucket.client) as server:
        server.add_client_error("head_object", "403", http_status_code=403)
        with pytest.raises(ConfigError, match=r"cannot read .*manifest\.json \(access is denied\)"):
            Checkpoint(storage)


def test_an_empty_page_hides_nothing_and_a_listing_ends_in_a_slash(remote, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{remote.port}")
    storage = s3.S3Storage.from_url("s3://runs/first")
    request = {"Bucket": "runs", "Prefix": "first/"}

    with botocore.stub.Stubber(storage.bucket.client) as server:
        for _ in range(2):
            server.add_response("list_objects_v2", {"IsTruncated": True, "NextContinuationToken": "2"}, request)
            last = {"Contents": [{"Key": "first/run.json", "Size": 1}]}
            server.add_response("list_objects_v2", last, request | {"ContinuationToken": "2"})

        assert storage.names() == {"run.json"}
        assert storage.is_committed("run.json")


@pytest.mark.sweep
def test_a_new_export_leaves_the_users_objects(remote):
    remote.train_until(None)
    remote.write("hf/model.gguf", b"mine")
    remote.write("hf/README.md", b"my card")

    remote.train_until(None, "max_duration=7ba")

    assert (remote.read("hf/model.gguf"), remote.read("hf/README.md.kept")) == (b"mine", b"my card")
    assert b"for 7 steps" in remote.read("hf/README.md")
    assert ".lock" not in remote.names()


class OnAShortLease(ProbedRecipe):
    def __init__(self, config, stop_after):
        lease.SECONDS = 3
        super().__init__(config, stop_after)


class Waits(OnAShortLease):
    """Before step 4, until the file that holds its process id is gone."""

    def build_callbacks(self):
        file = Path(self.config.run_name)

        class Wait(composer.Callback):
            def batch_start(self, state, logger):
                if state.timestamp.batch.value == 3:
                    file.with_name("draft").write_text(str(os.getpid()))
                    file.with_name("draft").rename(file)
                    wait_for(lambda: not file.exists(), 120)

        return [*super().build_callbacks(), Wait()]


@pytest.mark.ci
def test_a_second_job_is_refused_until_the_first_stalls_and_then_shuts_that_out(remote, config, tmp_path):
    with ThreadPoolExecutor(1) as beside:
        first = beside.submit(remote.train_until, None, f"run_name={tmp_path / 'waiting'}", recipe=Waits)
        wait_for(lambda: (tmp_path / "waiting").exists() and "checkpoints/ba2/manifest.json" in remote.names(), 120)
        process = int((tmp_path / "waiting").read_text())
        try:
            with pytest.raises(ConfigError, match=rf"another job is running in s3://.* \(process {process} on"):
                remote.train_until(None, ranks=2, recipe=OnAShortLease)
            os.kill(process, signal.SIGSTOP)
            second = remote.train_until(None, recipe=OnAShortLease)
            written = {name: remote.read(name) for name in remote.names()}
        finally:
            os.kill(process, signal.SIGCONT)
            (tmp_path / "waiting").unlink()
        with pytest.raises(RunError, match=r"another job has taken s3://.* over"):
            first.result()

    assert list(second.probe.examples) == [3, 4, 5, 6]
    assert {name: remote.read(name) for name in remote.names()} == written
    assert_same_records(remote.records(), train(config).records)


@pytest.mark.sweep
def test_of_jobs_that_start_at_one_moment_one_gets_the_lease(remote, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{remote.port}")
    monkeypatch.setattr(lease, "SECONDS", 6)
    storages = [s3.S3Storage.from_url(remote.config["save_folder"]) for _ in range(4)]
    assert [storage.names() for storage in storages] == [set()] * 4

    with ThreadPoolExecutor(4) as threads:
        tries = [threads.submit(lease.Lease, storage) for storage in storages]

    [held] = [each.result() for each in tries if not isinstance(each.exception(), ConfigError)]
    held.close()
    assert storages[0].names() == set()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("answer", [None, 412, 501], ids=["ignored", "never met", "not implemented"])
def test_a_lease_holds_and_passes_on_where_conditions_do_not_work(answer, remote, monkeypatch, recwarn):
    def faulty(params, **_):
        if params.pop("IfMatch", None) and answer:
            raise botocore.exceptions.ClientError({"ResponseMetadata": {"HTTPStatusCode": answer}}, "PutObject")

    monkeypatch.setenv("S3_ENDPOINT_URL", f"http://127.0.0.1:{remote.port}")
    storage = s3.S3Storage.from_url(remote.config["save_folder"])
    storage.bucket.client.meta.events.register("before-parameter-build.s3.PutObject", faulty)
    # So that each write renews it, and nothing else does.
    monkeypatch.setattr(lease, "SECONDS", 0)
    monkeypatch.setattr(lease.Lease, "_keep", lambda self: None)
    with contextlib.closing(lease.Lease(storage)):
        storage.put("run.json", b"ours")
        remote.write(".lock", b'{"id": "another job"}')
        with pytest.raises(RunError, match="another job has taken"):
            storage.put("run.json", b"too late")

    assert remote.read("run.json") == b"ours"
    assert any("no conditional writes" in str(each.message) for each in recwarn) == bool(answer)


@pytest.mark.sweep
def test_a_run_in_a_bucket_is_sampled_reported_and_asked(port, tmp_path):
    remote = Remote(
        port, talking_config(tmp_path) | {"samples": {"prompts": ["say ab"], "max_new_tokens": 5}}, tmp_path
    )
    url = remote.config["save_folder"]
    remote.train_until(2)
    remote.train_until(None)

    samples = [json.loads(line) for line in remote.read("samples.jsonl").splitlines()]
    reported = command("report", url, variables=remote.variables())
    asked = command("generate", url, "say ab", "--max-new-tokens", 5, variables=remote.variables())

    assert [line["step"] for line in samples] == [0, 4]
    assert (reported.returncode, b"<td>Restart</td>" in remote.read("report.html")) == (0, True)
    assert asked.stdout == samples[-1]["samples"][0]["answer"] + "\n"
