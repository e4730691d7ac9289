"""Composer's own algorithms and callbacks by name, on sharded weights and packed batches."""

import json
from pathlib import Path

import pytest
from composer.loggers import LoggerDestination
from composer.utils import dist

from llmft import ConfigError
from tests.support.jobs import LR, assert_equals_plain_loop, job_config, train

MONITORS = {
    "lr_monitor": {},
    "runtime_estimator": {},
    "speed_monitor": {"window_size": 1},
    "system_metrics_monitor": {},
}


class Lines(LoggerDestination):
    def __init__(self, path):
        self._path = Path(path)

    def log_metrics(self, metrics, step=None):
        if dist.get_global_rank() == 0:
            with self._path.open("a") as file:
                print(json.dumps({"step": step, **metrics}), file=file)


@pytest.fixture(scope="module")
def monitored(tmp_path_factory, saved_model):
    folder = tmp_path_factory.mktemp("monitored")
    logger = {"tests.training.test_monitors.Lines": {"path": str(folder / "heard.jsonl")}}
    config = job_config(folder, saved_model("llama")) | {"callbacks": MONITORS, "loggers": logger}
    job = train(config, "device_train_microbatch_tokens=64", ranks=2)
    return job, [json.loads(line) for line in (folder / "heard.jsonl").read_text().splitlines()]


@pytest.mark.sweep
def test_the_monitors_change_no_result(monitored, saved_model):
    job, _ = monitored

    assert job.fast_paths.description.startswith("packed")
    assert_equals_plain_loop(job, saved_model("llama"))


def test_the_monitors_figures_are_those_of_the_whole_step(monitored):
    _, heard = monitored

    assert [(line["step"], line["lr-SGD/group0"]) for line in heard] == [(1, LR), (2, LR), (3, LR)]
    for line in heard[1:]:
        steps = line["throughput/batches_per_sec"]
        assert line["throughput/tokens_per_sec"] / steps == pytest.approx(line["tokens"])
        assert line["throughput/samples_per_sec"] / steps == pytest.approx(line["examples"])
    assert heard[-1]["time/remaining_estimate"] == 0
    assert any("memory" in name for name in heard[0].keys() - {"peak_memory_bytes"})


def test_a_monitor_that_no_logger_hears_is_announced(saved_model, tmp_path):
    job = train(job_config(tmp_path, saved_model("llama")), "callbacks={lr_monitor: {}}")

    assert "No logger hears lr_monitor" in job.output


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithms={ema: {}}", "algorithms.ema: Composer's EMA keeps a copy"),
        ("algorithms={composer.algorithms.LabelSmoothing: {}}", "override token_losses"),
        ("algorithms={alibi: {}}", "has not been tested on packed batches"),
        ("callbacks={early_stopper: {}}", "use early_stopping"),
        ("callbacks={composer.loggers.InMemoryLogger: {}}", "move it to loggers"),
        ("callbacks={speed_monitor: {window_size: 0}}", r"speed_monitor\.window_size: .* whole number above 0"),
        ("callbacks={speed_monitor: {window: 3}}", r"speed_monitor\.window"),
    ],
)
def test_what_would_be_wrong_here_is_refused_with_the_reason(override, message, saved_model, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(job_config(tmp_path, saved_model("llama")), override)
    assert not (tmp_path / "run").exists()
