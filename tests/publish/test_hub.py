"""`export.push_to_hub` and `llmft export --push`, against a hub of our own."""

import contextlib
import io
import shlex

import pytest

import llmft
from tests.model.lora.test_lora import with_lora
from tests.support import jobs
from tests.support.hub import READERS_TOKEN, TOKEN, Hub
from tests.support.jobs import job_config, train
from tests.support.models import needs_current

pytestmark = needs_current


@pytest.fixture
def hub():
    with contextlib.closing(Hub()) as hub:
        yield hub


@pytest.fixture
def config(saved_model, tmp_path):
    return job_config(tmp_path, saved_model("llama")) | {"export": {"push_to_hub": "owner/tuned"}}


def pushing_job(config):
    with contextlib.redirect_stderr(errors := io.StringIO()):
        return jobs._train(llmft.Recipe, config, []), errors.getvalue()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_pushes_its_export_to_a_private_repository(hub, config, tmp_path):
    job, _ = hub.run(pushing_job, config, ranks=2)

    assert hub.files == {"tuned": contents(job.folder / "hf")}
    assert hub.is_private == {"tuned": True}
    assert not any(TOKEN.encode() in path.read_bytes() for path in job.folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("step", ["upload", "commit"])
def test_a_failure_midway_costs_nothing_and_its_command_mends_it(step, hub, config):
    hub.fails_at = step
    job, errors = hub.run(pushing_job, config)

    assert hub.files == {"tuned": {}}
    assert "the run is finished and kept, but nothing was pushed to owner/tuned" in errors
    hub.fails_at = None
    _, *arguments = shlex.split(errors.split("`")[-2])
    assert hub.run(jobs._command_here, *arguments).returncode == 0
    assert hub.files == {"tuned": contents(job.folder / "hf")}


def test_the_command_that_tries_again_uploads_the_same_kind_of_export(hub, saved_model, tmp_path):
    job = train(with_lora(job_config(tmp_path, saved_model("llama"))))
    hub.fails_at = "commit"
    failed = hub.run(jobs._command_here, "export", job.folder, "--push", "owner/tuned", "--no-merge-adapter")
    hub.fails_at = None
    _, *arguments = shlex.split(failed.stderr.split("`")[-2])

    assert hub.run(jobs._command_here, *arguments).returncode == 0
    assert "adapter_model.safetensors" in hub.files["tuned"]
    assert "model.safetensors" not in hub.files["tuned"]


@pytest.mark.parametrize(
    ("token", "message"),
    [("", "there is no token"), ("hf_" + "x" * 34, "cannot write to"), (READERS_TOKEN, "cannot write to")],
    ids=["none", "wrong", "reader"],
)
def test_a_token_that_cannot_write_stops_the_job_before_it_trains(token, message, hub, config, tmp_path):
    hub.files["tuned"], hub.is_private["tuned"] = {}, True
    with pytest.raises(llmft.ConfigError, match=f"export.push_to_hub: {message}.*HF_TOKEN") as error:
        hub.run(pushing_job, config, token=token, ranks=2)

    assert not token or token not in str(error.value)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.sweep
def test_only_a_public_push_goes_public_and_only_an_earlier_models_files_go(hub, saved_model, tmp_path):
    job = train(with_lora(job_config(tmp_path, saved_model("llama"))))
    (job.folder / "hf/notes.txt").write_text("not for others")
    push = jobs._command_here, "export", job.folder, "--push", "owner/open"
    assert hub.run(*push, "--public").returncode == 0
    assert "Not uploaded: notes.txt" in hub.run(*push[:2], job.folder / "hf", *push[3:], "--public").stdout
    assert hub.run(*push[:2], tmp_path / "typo", "--push", "owner/typo").returncode == 2
    hub.files["open"]["paper.pdf"] = b"theirs"
    refused = hub.run(*push)
    assert hub.run(*push, "--public", "--no-merge-adapter").returncode == 0

    assert (refused.returncode, "owner/open is public; add --public" in refused.stderr) == (2, True)
    assert hub.is_private == {"open": False}
    assert hub.files["open"].keys() >= {"adapter_model.safetensors", "paper.pdf"}
    assert hub.files["open"].keys().isdisjoint(["model.safetensors", "config.json", "notes.txt"])
