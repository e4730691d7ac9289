"""Where a run starts when its folder or its config has changed, and when it refuses to."""

import functools
import json
import shutil

import pytest
import torch

from llmft import ConfigError
from tests.support.jobs import batches_of, job_config, token_rows, train
from tests.support.models import CHATML, save_with_tokenizer
from tests.support.reference import load_plain, plain_loss, plain_steps, relative_distance
from tests.support.resuming import assert_bit_equal, assert_same_records, resumable_config, train_until


@pytest.fixture
def config(saved_model, tmp_path):
    return resumable_config(tmp_path, saved_model("llama"))


@pytest.mark.sweep
def test_a_finished_run_does_nothing_but_mends_a_lost_export(config):
    first = train(config)
    records, weights = first.records, load_plain(first.folder / "hf").state_dict()
    assert train(config, ranks=2).fast_paths is None

    shutil.rmtree(first.folder / "hf")
    train(config, ranks=2)

    assert_same_records(first.records, records)
    assert_bit_equal(load_plain(first.folder / "hf").state_dict(), weights)


@pytest.mark.sweep
def test_raising_max_duration_continues_on_the_longer_schedule(config):
    config["scheduler"] = {"name": "linear_decay_with_warmup"}
    train(config, "max_duration=4ba")
    job = train(config, ranks=2)

    assert [step["lr"] / 3e-3 for step in job.steps] == pytest.approx(
        [1, 3 / 4, 2 / 4, 1 / 4, 4 / 8, 3 / 8, 2 / 8, 1 / 8]
    )
    assert [record["step"] for record in job.evaluations] == [0, 3, 4, 6, 8]


def test_a_changed_learning_rate_is_applied_and_announced(config, saved_model):
    config |= {
        "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9},
        "scheduler": {"name": "constant"},
        "max_duration": "1ep",
    }
    config["train_loader"]["dataset"]["shuffle"] = False
    train_until(1, config)
    job = train_until(None, config, "optimizer.lr=0.02", "optimizer.momentum=0.5")
    plain, batches = load_plain(saved_model("llama")), batches_of(token_rows())
    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    plain_steps(plain, batches[:1], optimizer)
    optimizer.param_groups[0].update(lr=0.02, momentum=0.5)
    plain_steps(plain, batches[1:], optimizer)

    assert (
        "applied from here on: optimizer.lr (was 0.1, is 0.02) and optimizer.momentum (was 0.9, is 0.5)" in job.output
    )
    assert relative_distance(load_plain(job.folder / "hf").state_dict(), plain.state_dict()) < 1e-5


@pytest.mark.ci
def test_a_run_that_would_no_longer_be_the_same_is_refused_by_name(config, tmp_path):
    model = save_with_tokenizer("llama", tmp_path / "model")
    config["model"]["pretrained_model_name_or_path"] = str(model)
    other = load_plain(shutil.copytree(model, tmp_path / "other"))
    other.model.layers[1].mlp.up_proj.weight.data *= 2
    other.save_pretrained(tmp_path / "other")
    (tmp_path / "chat.jinja").write_text(CHATML)
    job = train_until(2, config)
    files = {path: path.read_bytes() for path in job.folder.rglob("[!.]*.*")}
    anew = f"load_path={job.folder}/checkpoints/ba2 load_weights_only=true"

    for override, message in {
        f"train_loader.dataset.path={tmp_path / 'eval.jsonl'}": f"differs in train_loader.dataset .*{anew}",
        f"tokenizer.chat_template={tmp_path / 'chat.jinja'}": r"differs in tokenizer \(other content\);",
        f"model.pretrained_model_name_or_path={tmp_path / 'other'}": r"differs in model \(other content\);",
        "model.config_overrides.rms_norm_eps=0.1": "differs in model",
        "global_train_batch_size=8": r"differs in global_train_batch_size \(was 7, is 8\)",
        "seed=1": "differs in seed",
        "optimizer.name=adamw_8bit": "differs in optimizer.name",
        "max_duration=1ba": "max_duration: it ends at step 1",
        "autoresume=false": "would overwrite the checkpoints",
        f"load_path={tmp_path}": "holds the checkpoints of a run that did not start from",
    }.items():
        with pytest.raises(ConfigError, match=message):
            train(config, override)
    with pytest.raises(ConfigError, match=r"differs in optimizer\.lr .* no step is left"):
        train(config, "max_duration=2ba", "optimizer.lr=1", ranks=2)
    assert {path: path.read_bytes() for path in files} == files


def test_the_model_the_data_and_the_run_may_move(config, saved_model, tmp_path):
    train_until(2, config)
    job = train_until(
        3,
        config,
        f"model.pretrained_model_name_or_path={shutil.copytree(saved_model('llama'), tmp_path / 'moved')}",
        f"train_loader.dataset.path={(tmp_path / 'train.jsonl').rename(tmp_path / 'moved.jsonl')}",
        f"save_folder={(tmp_path / 'run').rename(tmp_path / 'moved run')}",
    )

    assert list(job.probe.examples) == [3]


@pytest.mark.sweep
def test_starting_anew_from_a_checkpoints_weights_and_resuming_that(config, saved_model, tmp_path):
    source, rows = train(config, ranks=2), token_rows(6, seed=5)
    (tmp_path / "next").mkdir()
    anew = job_config(tmp_path / "next", saved_model("llama"), rows) | {
        "load_path": str(source.folder),
        "load_weights_only": True,
        "max_duration": "3ba",
    }

    train_until(1, anew, ranks=3)
    job = train_until(None, anew)

    assert job.steps[0]["loss"] == pytest.approx(plain_loss(load_plain(source.folder / "hf"), rows)[0].item(), abs=1e-5)
    assert list(job.probe.examples) == [2, 3]


@pytest.mark.sweep
def test_a_load_path_that_does_not_fit_is_refused(config, saved_model, tmp_path):
    source = train(config).folder
    start = functools.partial(train, config | {"save_folder": str(tmp_path / "new"), "load_weights_only": True})

    with pytest.raises(ConfigError, match="is a Hugging Face model and no checkpoint"):
        start(f"load_path={source / 'hf'}")
    with pytest.raises(ConfigError, match=r"come further; raise it, or start anew .* with load_weights_only=true"):
        start(f"load_path={source}", "load_weights_only=false", "max_duration=1ba")
    with pytest.raises(ConfigError, match="load_path: there is no checkpoint in"):
        start(f"load_path={tmp_path / 'absent'}")
    with pytest.raises(ConfigError, match=r"has other tensor names than the model: .*decoder"):
        start(f"load_path={source}", f"model.pretrained_model_name_or_path={saved_model('opt')}", ranks=2)
    with pytest.raises(ConfigError, match=r"has other shapes than the model: .*mlp"):
        start(f"load_path={source}", "model.pretrained=false", "model.config_overrides.intermediate_size=8")
    assert json.loads((source / "run.json").read_text())["finished"]
