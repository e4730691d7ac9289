"""No secret reaches a file or a message."""

import json

import pytest
import yaml
from omegaconf import OmegaConf

from llmft import ConfigError, load_config
from llmft.config.dump import dump_config
from llmft.runtime import redacted
from llmft.runtime.lifetime import exit_for
from tests.support.jobs import command, job_config, train
from tests.support.resuming import train_until

TOKEN = "hf_" + "a" * 34
MINIMAL = {
    "model": {"pretrained_model_name_or_path": "some/model"},
    "train_loader": {"dataset": {"path": "train.jsonl"}},
    "save_folder": "runs/first",
}
HOOK = "tests.support.hooks.Hook"
ARGUMENTS = {
    "hf": TOKEN,
    "hook": "${oc.env:MY_PASS}",
    "through": "x ${variables.short}",
    "headers": ["Authorization: Bearer abc123456789", "X-Api-Key: k3y-of-the-header"],
    "url": "https://user:pa/ss@localhost/x",
    "flags": "--quiet --password=on-the-line",
    "targets": [{"name": "a", "password": "within-a-list"}],
}
VARIABLES = {"MY_PASS": "open sesame", "PIN": "zq7"}
SECRETS = [TOKEN, "sesame", "zq7", "abc123456789", "k3y-of", "pa/ss", "on-the-line", "within-a-list", "never-used"]


def dumped(*overrides, **values):
    return dump_config(load_config(MINIMAL | values, overrides))


@pytest.fixture
def config(saved_model, tmp_path):
    variables = {"short": "${oc.env:PIN}", "spare": "never-used"}
    return job_config(tmp_path, saved_model("llama")) | {"variables": variables, "callbacks": {HOOK: ARGUMENTS}}


def test_no_file_of_a_run_holds_a_secret_under_an_innocent_name(config):
    train_until(1, config, variables=VARIABLES)
    job = train_until(None, config, variables=VARIABLES | {"MY_PASS": "another sesame"})
    assert command("report", job.folder).returncode == 0

    files = {path: path.read_bytes() for path in job.folder.rglob("*") if path.is_file()}
    assert [(path, secret) for path in files for secret in SECRETS if secret.encode() in files[path]] == []
    assert "Changed" not in job.output
    saved = yaml.safe_load(files[job.folder / "config.yaml"])
    assert saved["callbacks"][HOOK]["hook"] == "${oc.env:MY_PASS}"
    assert saved["variables"] == {"short": "${oc.env:PIN}"}


@pytest.mark.sweep
def test_a_run_that_was_stored_with_its_secrets_is_the_same_run_and_its_report_hides_them(config):
    folder = train(config, variables=VARIABLES).folder
    in_the_clear = ARGUMENTS | {"hook": "open sesame", "through": "x zq7"}
    status = json.loads((folder / "run.json").read_text())
    status["identity"][f"callbacks.{HOOK}"] = in_the_clear
    (folder / "run.json").write_text(json.dumps(status))
    (folder / "config.yaml").write_text(yaml.safe_dump({"callbacks": {HOOK: ARGUMENTS}}))

    assert "has finished already" in train(config, variables=VARIABLES).output
    assert command("report", folder).returncode == 0
    assert [secret for secret in SECRETS if secret in (folder / "report.html").read_text()] == []


def test_settings_from_the_environment_are_written_as_references_and_compared_by_value(config):
    config |= {"seed": "${oc.decode:${oc.env:SEED}}", "save_folder": "${oc.env:RUNS}/one"}
    variables = VARIABLES | {"RUNS": config["model"]["pretrained_model_name_or_path"] + "-runs", "SEED": 3}
    job = train_until(1, config, variables=variables)

    saved = yaml.safe_load((job.folder / "config.yaml").read_text())
    assert (saved["seed"], saved["save_folder"]) == (config["seed"], config["save_folder"])
    assert command("report", job.folder).returncode == 0
    assert "SEED" not in (job.folder / "report.html").read_text()
    with pytest.raises(ConfigError, match=rf"{job.folder}.* seed \(was 3, is 4\)"):
        train(config, variables=variables | {"SEED": 4})


def test_the_working_directory_is_no_password(monkeypatch):
    monkeypatch.setenv("PWD", "/home/project")

    assert redacted("/home/project/rows.jsonl") == "/home/project/rows.jsonl"


def test_a_dump_with_references_loads_to_the_same_config(monkeypatch):
    monkeypatch.setenv("PLACE", "/data")
    variables = {"files": {"name": "rows.jsonl", "path": "${oc.env:PLACE}/${.name}"}}
    config = load_config(MINIMAL | {"variables": variables}, ["train_loader.dataset.path=${variables.files.path}"])

    text = OmegaConf.to_yaml(dump_config(config))

    assert "/data" not in text
    assert load_config(yaml.safe_load(text)) == config


@pytest.mark.parametrize(
    ("override", "secret"),
    [
        (f"tokenizer.kwargs=token:{TOKEN}", TOKEN),
        ("tokenizer.kwargs=token:hf_abc", "hf_abc"),
        ("seed=https://user:pa/ss@localhost/x", "pa/ss"),
        ("precision=${oc.env:MY_PASS}", "sesame"),
        ("model.peft_config.r=${oc.env:MY_PASS}", "sesame"),
        (f"tokenizer.{TOKEN}=1", TOKEN),
    ],
)
def test_a_refusal_repeats_no_secret(override, secret, monkeypatch):
    monkeypatch.setenv("MY_PASS", "open sesame")

    with pytest.raises(ConfigError) as error:
        dumped(override)

    assert secret not in str(error.value)


@pytest.mark.parametrize("key", ["model.pretrained_model_name_or_path", "train_loader.dataset.path"])
def test_a_command_repeats_no_password_of_a_url(key, saved_model, tmp_path):
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(job_config(tmp_path, saved_model("llama"))))

    result = command("inspect", tmp_path / "train.yaml", f"{key}=https://user:pa/ss@localhost/x")

    assert result.returncode == 2
    assert "localhost/x" in result.stderr
    assert "pa/ss" not in result.stderr + result.stdout


def test_a_traceback_passes_the_filter(capsys, monkeypatch):
    monkeypatch.setattr("llmft.runtime.signals.ignore_stop_signals", lambda: None)

    with pytest.raises(SystemExit):
        exit_for(KeyError(TOKEN))

    assert capsys.readouterr().err == "KeyError: '<redacted>'\n"


def test_a_variable_within_a_longer_text_is_hidden_wherever_it_turns_up(monkeypatch):
    monkeypatch.setenv("MY_PASS", "part-of-a-path")
    dumped(callbacks={HOOK: {"url": "http://localhost/hook/${oc.env:MY_PASS}"}})

    assert str(ConfigError("no answer at /hook/part-of-a-path")) == "no answer at /hook/<redacted>"


def test_a_variables_default_is_written_unless_it_is_a_secret():
    arguments = {"project": "${oc.env:UNSET_A,my-own-project}", "hf": f"${{oc.env:UNSET_B,{TOKEN}}}"}

    text = OmegaConf.to_yaml(dumped(callbacks={HOOK: arguments}))

    assert yaml.safe_load(text)["callbacks"][HOOK] == arguments | {"hf": "${oc.env:UNSET_B}"}


@pytest.mark.parametrize(
    "text",
    [
        "Basic arithmetic: what is the secret: love?",
        "The bearer should, in law, explain the Bearer token.",
        "runs/sk-llama-3-8b-instruct-v2 Secretary: 10am connect(password=password)",
        "http://localhost:8000/users/@me",
        "hf_causal_lm hf_checkpointer task-specific-instruction-tuning",
        "eos_token=</s> pad_token:<pad> max_tokens=128000",
        "https://localhost:8080/models/a",
    ],
)
def test_innocent_text_stays(text):
    assert dumped(samples={"prompts": [text]})["samples"]["prompts"] == [text]
