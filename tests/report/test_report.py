"""`llmft report`, as a real browser shows it."""

import json
import math
import shutil

import numpy as np
import pytest

from llmft import cli
from llmft.report.buckets import MOST_BUCKETS, bucketed
from llmft.report.metrics import written
from llmft.run.records import Series, read_series
from tests.support import ROOT
from tests.support.browser import chromium
from tests.support.resuming import train_until
from tests.support.talking import talking_config

MARKUP = "</script></title><img src=x onerror=\"document.title='ran'\"> {{ 7*7 }} &amp; <b>'"
STORED = ROOT / "tests/stored/v1/run"


def report(*arguments):
    with pytest.raises(SystemExit) as exit:
        cli.main(["report", *map(str, arguments)])
    return exit.value.code


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Stopped after step 2 on one rank, and finished on two."""
    config = talking_config(tmp_path_factory.mktemp("reported")) | {
        "run_name": MARKUP,
        "callbacks": {"tests.support.hooks.Hook": {MARKUP: MARKUP, "hf_token": "hf_0123456789abcdefghij"}},
        "samples": {"prompts": [MARKUP], "max_new_tokens": 4},
        "eval_first": True,
        "max_seq_len": 120,
    }
    config["eval_loader"] = config["train_loader"]
    train_until(2, config)
    return train_until(None, config, ranks=2)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some runs, and gives a way to find its parts."""

    def open_report(*runs):
        assert report(*runs, "--out", tmp_path / "page.html") == 0
        browser.get((tmp_path / "page.html").as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    return open_report


def texts(elements):
    return [element.get_property("textContent").strip() for element in elements]


def edited(job, folder, **files):
    """A copy of the run with other lines in some files."""
    shutil.copytree(job.folder, folder, ignore=shutil.ignore_patterns("checkpoints", "hf"))
    for name, lines in files.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder


@pytest.mark.ci
def test_the_page_has_the_charts_the_restart_the_setup_and_the_answers(job, show):
    find = show(job.folder)
    facts = dict(zip(texts(find(".facts dt")), texts(find(".facts dd")), strict=True))
    answers = [line["samples"][0]["answer"].strip() for line in job.lines("samples.jsonl")]

    assert texts(find(".state")) == ["Finished"]
    assert texts(find("figcaption")) == [
        *("Loss", "Evaluation loss", "Perplexity", "Token accuracy %"),
        *("Learning rate", "Gradient norm", "Speed tokens/s", "Peak memory GiB"),
    ]
    assert texts(find(".events td"))[:2] == ["2", "Restart, world size 1 to 2"]
    assert [mark.get_attribute("x1") for mark in find(".overview line.resize")] == ["50.0%"]
    assert facts["Fast paths"] == job.fast_paths.description
    assert "12 rows" in facts["Data"]
    assert texts(find(".answer")) == [answers[0], answers[-1]]


def test_the_answers_are_those_of_the_exported_step(job, tmp_path):
    samples = [{"step": step, "samples": [{"prompt": "p", "answer": f"answer of {step}"}]} for step in (0, 2, 4)]
    folder = edited(job, tmp_path / "run", samples=samples)
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | {"best_step": 2}))

    assert report(folder) == 0
    assert [f"answer of {step}" in (folder / "report.html").read_text() for step in (0, 2, 4)] == [True, True, False]
    assert "<dt>Best step</dt><dd><b>2</b>" in (folder / "report.html").read_text()


@pytest.mark.sweep
def test_markup_in_the_data_stays_text(job, show, browser, tmp_path):
    sample = dict.fromkeys(["prompt", "reference", "answer"], MARKUP)
    start = dict.fromkeys(["time", "model", "hardware", "fast_paths"], MARKUP) | {"step": 0, "data": [MARKUP]}
    other = edited(job, tmp_path / "<i>", samples=[{"step": 4, "samples": [sample]}], starts=[start, start])

    find = show(job.folder, other)

    assert browser.title.startswith(MARKUP)
    assert (find("img, i"), len(find("script"))) == ([], 1)
    assert texts(find(".prompt, .reference")) == [MARKUP] * 3
    assert MARKUP in texts(find(".answer"))
    assert MARKUP in texts(find(".events td"))
    assert f"callbacks.tests.support.hooks.Hook.{MARKUP}" in texts(find(".settings td"))
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert "hf_0123456789" not in browser.page_source


def test_the_pointer_reads_each_runs_value_and_a_run_can_be_hidden(job, show, browser, tmp_path):
    from selenium.webdriver import ActionChains

    doubled = [record | {"loss": 2 * record["loss"]} for record in job.steps]
    find = show(job.folder, edited(job, tmp_path / "doubled", metrics=doubled))
    [plot] = find(".overview .plot")

    def values_in_the_middle():
        ActionChains(browser).scroll_to_element(plot).move_to_element(plot).perform()
        rows = zip(texts(find(".overview .readout .name")), texts(find(".overview .readout b")), strict=True)
        return {name: float(value) for name, value in rows if name.endswith("Training loss")}

    first, second = (f"{MARKUP} ({number}), Training loss" for number in (1, 2))
    loss = job.steps[1]["loss"]
    assert values_in_the_middle() == pytest.approx({first: loss, second: 2 * loss}, rel=1e-3)
    find("nav input")[0].click()
    assert list(values_in_the_middle()) == [second]


def test_a_run_that_diverged_and_is_still_writing_is_shown(job, show, tmp_path):
    records = [{"step": 1, "loss": 2.0}, {"step": 2, "loss": math.nan}, {"step": 3, "loss": math.inf}]
    folder = edited(job, tmp_path / "running", metrics=records)
    (folder / "run.json").write_text('{"llmft_format": 1, "finished": false}')
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')

    find = show(folder)

    assert texts(find(".state")) == ["Not finished"]
    assert [note[2:] for note in texts(find(".note"))] == ["Training loss: not finite at step 2 and 1 more."]


def test_a_folder_of_the_first_format_is_shown(show):
    steps = [json.loads(line) for line in (STORED / "metrics.jsonl").read_text().splitlines() if '"loss"' in line]

    [curve] = show(STORED)(".overview .training polyline")

    assert len(curve.get_attribute("points").split()) == len(steps)


def test_the_page_goes_into_the_run_by_default(job, capsys):
    assert report(job.folder) == 0
    assert capsys.readouterr().out == f"Wrote {job.folder}/report.html\n"
    assert "<img" not in (job.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("status", "message"),
    [(None, "is not a run"), ("{", "is damaged"), ('{"llmft_format": 2, "finished": true}', "from a newer llmft")],
)
def test_what_is_no_run_is_refused(status, message, tmp_path, capsys):
    if status:
        (tmp_path / "run.json").write_text(status)

    assert report(tmp_path) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_a_damaged_line_costs_only_itself():
    series, damaged = read_series(
        b'{"step": 1, "loss": 3}\n{"ste\n{"step": 2, "loss": "x"}\n{"step": 3, "loss": 1.5}\n', ["loss"]
    )

    assert (series["loss"].steps.tolist(), series["loss"].values.tolist(), damaged) == ([1, 3], [3, 1.5], 2)


def test_a_long_series_keeps_its_spike():
    values = np.ones(100_000)
    values[54_321] = 90

    buckets = bucketed(Series(np.arange(1, 100_001), values))

    [spike] = np.flatnonzero(buckets.high == 90)
    assert len(buckets.mean) == MOST_BUCKETS
    assert buckets.first[spike] <= 54_322 <= buckets.last[spike]


@pytest.mark.parametrize(
    ("value", "text"), [(0.693147, "0.6931"), (66_844, "66.84k"), (999_999, "1M"), (2e-5, "2e-5"), (-0.0, "0")]
)
def test_numbers_are_short(value, text):
    assert written(value) == text
