"""`llmft.train`, in a script and in a notebook."""

import os
import signal

import pytest
import yaml

import llmft
from tests.model.lora.test_lora import LORA
from tests.support.jobs import job_config, token_rows, train
from tests.support.ranks import run_ranks
from tests.support.resuming import assert_same_records
from tests.support.shards import with_data, write_mds

SWEEP = """
runs = [
    llmft.train("train.yaml", [f"optimizer.lr={rate}", f"save_folder=runs/{rate}"], nproc=ranks)
    for rate, ranks in [(0.05, 1), (0.2, 2)]
]
llmft.compare(runs)
"""


def in_one_process(config, jobs):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    handler, results = signal.getsignal(signal.SIGINT), []
    for overrides in jobs:
        try:
            results.append(llmft.train(config, overrides))
        except llmft.ConfigError as error:
            results.append(error)
    assert signal.getsignal(signal.SIGINT) is handler
    return results


def test_jobs_in_one_process_give_what_each_gives_alone(saved_model, tmp_path):
    config = job_config(tmp_path, saved_model("llama")) | {"save_folder": tmp_path / "first"}
    adapter = [f"model.peft_config={LORA}"]
    jobs = [[], ["optimizer.disable_grad=nothing", f"save_folder={tmp_path / 'second'}"]]
    jobs += [[*adapter, f"save_folder={tmp_path / 'second'}"], ["max_duration=2ep"]]
    [(first, error, second, longer)] = run_ranks(1, in_one_process, config, jobs)

    assert (first.folder, first.export) == (tmp_path / "first", tmp_path / "first/hf")
    assert "matches no weight" in str(error)
    for number, (result, overrides) in enumerate([(first, []), (second, adapter), (longer, ["max_duration=2ep"])]):
        alone = train(config | {"save_folder": str(tmp_path / f"alone{number}")}, *overrides)
        assert_same_records(result.metrics, alone.records, tolerance=0)


def test_overrides_from_a_generator_reach_the_ranks_and_others_than_text_are_refused(tmp_path, monkeypatch):
    config, given = job_config(tmp_path, "a/model"), []
    monkeypatch.setattr("llmft.from_python._train", lambda config, source, overrides, nproc: given.extend(overrides))
    monkeypatch.setattr("llmft.from_python.Result.of", lambda config: None)

    llmft.train(config, (f"{key}=3" for key in ["seed"]), nproc=2)

    assert given == ["seed=3"]
    for wrong in ({"seed": 3}.items(), {"seed": 3}, "seed=3", 2):
        with pytest.raises(llmft.ConfigError, match="overrides: give a list of key=value"):
            llmft.train(config, wrong)


@pytest.mark.sweep
def test_jobs_in_one_process_download_shards_once(saved_model, tmp_path):
    remote, cache = write_mds(tmp_path / "shards", token_rows()), tmp_path / "cache"
    config = with_data(job_config(tmp_path, saved_model("llama")), remote=remote, local=str(cache))

    run_ranks(1, in_one_process, config, [[], [f"save_folder={tmp_path / 'second'}"]])

    assert sorted(cache.rglob("*.mds")) == [cache / path.name for path in sorted(tmp_path.glob("shards/*.mds"))]


@pytest.mark.ci
def test_a_notebook_trains_twice_and_compares_the_runs(saved_model, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ["nbclient", "nbformat"])
    config = job_config(tmp_path, saved_model("llama"))
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    cells = ["import llmft", SWEEP, "runs[1]", "print(runs[1].metrics[-1]['loss'], runs[1].export.name)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=tmp_path)

    _, sweep, one, figures = (cell.outputs for cell in notebook.cells)
    *bars, report = (output.data["text/html"] for output in sweep if "data" in output)
    assert [bar.partition(">")[0] for bar in bars] == ['<progress value="3" max="3"'] * 2
    assert "optimizer.lr" in report
    assert one[0].data["text/html"].startswith("<iframe")
    assert not any("\x1b" in output.get("text", "") or output.get("name") == "stderr" for output in sweep)
    loss, export = figures[0].text.split()
    assert (float(loss), export) == (pytest.approx(train(config, "optimizer.lr=0.2").steps[-1]["loss"], rel=1e-5), "hf")
