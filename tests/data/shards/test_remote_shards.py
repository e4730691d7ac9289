"""MDS shards from an S3 server on loopback."""

import os
import signal
import time

import composer
import pytest
import torch

from llmft.parallel import ranks
from llmft.runtime import RunError
from tests.support.jobs import job_config, token_rows, train
from tests.support.reference import load_plain, plain_loss
from tests.support.resuming import ProbedRecipe, assert_same_records, resumable_config, train_until
from tests.support.shards import command, inspected, with_data

pytest.importorskip("moto")

from tests.support.s3 import BUCKET, client_for, s3_server

pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def server(port):
    return {"variables": {"S3_ENDPOINT_URL": f"http://127.0.0.1:{port}"}}


def prepared(config, name, server):
    url = f"s3://{BUCKET}/{name}"
    status, _, errors = command("prepare", config, "--out", url, "--shard-size", "2KiB", **server)
    assert status == 0, errors
    return url


class KilledInStepFive(ProbedRecipe):
    def build_callbacks(self):
        checkpoints = self.folder.path / "checkpoints"

        class Kill(composer.Callback):
            def after_backward(self, state, logger):
                if state.timestamp.batch == 4 and ranks.rank() == 0:
                    while not (checkpoints / "ba4").exists():
                        time.sleep(0.05)
                    os.kill(os.getpid(), signal.SIGKILL)

        return [*super().build_callbacks(), Kill()]


def test_two_then_one_then_three_ranks_with_a_kill_equal_the_unbroken_run(server, saved_model, tmp_path):
    source = job_config(tmp_path, saved_model("llama"), token_rows(240))
    url = prepared(source, "train", server)
    config = with_data(resumable_config(tmp_path, saved_model("llama")), remote=url, local=str(tmp_path / "cache"))
    config["save_interval"] = "2ba"
    elsewhere = [f"save_folder={tmp_path / 'unbroken'}", "train_loader.dataset.local=null"]
    unbroken = train_until(None, config, *elsewhere, **server)

    train_until(2, config, ranks=2, **server)
    with pytest.raises(EOFError):
        train_until(None, config, recipe=KilledInStepFive, **server)
    last = train_until(None, config, ranks=3, **server)

    assert [step["world_size"] for step in last.steps] == [2, 2, 1, 1, 3, 3, 3, 3]
    assert_same_records(last.records, unbroken.records)
    assert last.probe.examples == {step: unbroken.probe.examples[step] for step in range(5, 9)}
    assert "240 rows in 27 shard(s)" in last.output
    assert 0 < len(list(tmp_path.glob("cache/*.mds"))) < 27


def test_evaluation_counts_each_of_101_rows_once_on_any_ranks(server, saved_model, tmp_path):
    rows = token_rows(101, seed=3)
    source = job_config(tmp_path, saved_model("llama"), rows)
    url = prepared(source, "eval", server)
    assert inspected(with_data(source, remote=url), **server) == inspected(source)
    config = with_data(job_config(tmp_path, saved_model("llama")), "eval_loader", remote=url)
    with torch.no_grad():
        loss, targets = plain_loss(load_plain(saved_model("llama")), rows)

    for count in (1, 2, 3):
        settings = ["eval_first=true", "max_duration=1ba", f"save_folder={tmp_path / str(count)}"]
        first, last = train(config, *settings, ranks=count, **server).evaluations
        assert first["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert first["eval_target_tokens"] == last["eval_target_tokens"] == targets


class Impatient(ProbedRecipe):
    def run(self):
        from llmft.data.shards import download

        download._DOWNLOAD_TRIES = 1
        super().run()


def test_a_shard_that_cannot_be_fetched_stops_all_ranks_with_the_cause(server, port, saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama"), token_rows(60))
    url = prepared(config, "holed", server)
    client_for(port).delete_object(Bucket=BUCKET, Key="holed/shard.00005.mds")

    with pytest.raises(RunError, match=r"remote: cannot read shard 5 \(.*shard\.00005\.mds"):
        train(with_data(config, remote=url), ranks=2, recipe=Impatient, **server)
