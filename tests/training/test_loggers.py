"""TensorBoard, MLflow and W&B hear `metrics.jsonl` as one run, over a stop and a crash."""

import json

import composer
import pytest

from llmft import ConfigError
from tests.support.jobs import train
from tests.support.resuming import ProbedRecipe, resumable_config, train_until
from tests.support.talking import talking_config

for package in ("mlflow", "tensorboard", "wandb"):
    pytest.importorskip(package)

SECRET = "hf_0123456789abcdefghij"
METRICS = ("loss", "lr", "grad_norm", "eval_loss", "eval_token_accuracy")


class Crash(composer.Callback):
    def batch_start(self, state, logger):
        if state.timestamp.batch == 5:
            raise ZeroDivisionError


class CrashingRecipe(ProbedRecipe):
    def build_callbacks(self):
        return [*super().build_callbacks(), Crash()]


@pytest.fixture(scope="module")
def job(tmp_path_factory, saved_model):
    """Stopped after step 2, and crashed after step 5, so that step 5 is trained twice."""
    config = resumable_config(tmp_path_factory.mktemp("logged"), saved_model("llama")) | {
        "save_interval": "4ba",
        "loggers": {"tensorboard": {}, "mlflow": {}, "wandb": {"project": "tests"}},
        "callbacks": {"speed_monitor": {"window_size": 1}},
        "variables": {"hf_token": SECRET, "note": f"with {SECRET}"},
    }
    train_until(2, config, ranks=2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        train(config, recipe=CrashingRecipe)
    return train_until(None, config, "fsdp_config.sharding_strategy=NO_SHARD", ranks=2)


def assert_are_the_records(points_of, job):
    for name in METRICS:
        expected = [(record["step"], pytest.approx(record[name], rel=1e-4)) for record in job.records if name in record]
        assert points_of(name) == expected, name
    assert points_of("throughput/batches_per_sec")


@pytest.mark.sweep
def test_tensorboard_shows_one_curve_with_each_step_once(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(job.folder / "tensorboard")).Reload()

    assert_are_the_records(lambda name: [(point.step, point.value) for point in events.Scalars(name)], job)


@pytest.mark.sweep
def test_mlflow_holds_one_finished_run_with_each_step_once(job, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient((job.folder / "mlflow").as_uri())
    [run] = client.search_runs([client.get_experiment_by_name("llmft").experiment_id])

    def points_of(name):
        return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))

    assert_are_the_records(points_of, job)
    assert (run.info.status, run.data.params["optimizer.lr"]) == ("FINISHED", "0.003")
    assert run.data.tags["now.fsdp_config.sharding_strategy"] == "NO_SHARD"


@pytest.mark.sweep
def test_mlflow_holds_each_labelled_evaluation_once_after_a_resume(tmp_path, monkeypatch):
    import mlflow

    config = talking_config(tmp_path) | {"eval_interval": "1ba", "loggers": {"mlflow": {}}}
    dataset = config["train_loader"]["dataset"]
    config["eval_loader"] = [{"label": "a:b", "dataset": dataset}]
    config["eval_tasks"] = [{"label": "task", "dataset": dataset, "scorers": ["contains"], "max_new_tokens": 2}]
    train_until(2, config)
    job = train(config)

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient((job.folder / "mlflow").as_uri())
    [run] = client.search_runs([client.get_experiment_by_name("llmft").experiment_id])
    for name in ("loss", "tokens_per_second", "a_b/eval_loss", "task/eval_contains", "task/cut_off"):
        assert sorted(point.step for point in client.get_metric_history(run.info.run_id, name)) == [1, 2, 3, 4], name


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    store = DataStore()
    store.open_for_scan(str(path))
    return [Record.FromString(data) for data in iter(store.scan_data, None)]


@pytest.mark.sweep
def test_wandb_offline_writes_each_job_under_one_id(job):
    files = sorted(job.folder.glob("wandb/offline-run-*/*.wandb"))
    jobs = list(map(read_wandb, files))
    rows = {}
    for row in (row for each in jobs for row in each["rows"]):
        rows.setdefault(row["step"], {}).update(row)

    assert len({each["id"] for each in jobs}) == 1
    assert [each["exit_code"] for each in jobs] == [0, 1, 0]
    assert_are_the_records(lambda name: [(step, row[name]) for step, row in rows.items() if name in row], job)


def read_wandb(file):
    records = wandb_records(file)
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return {
        "id": next(record.run.run_id for record in records if record.HasField("run")),
        "exit_code": next(record.exit.exit_code for record in records if record.HasField("exit")),
        "rows": rows,
    }


@pytest.mark.sweep
def test_no_secret_reaches_a_file(job):
    files = [path for path in job.folder.rglob("*") if path.is_file()]

    assert {"tensorboard", "mlflow", "wandb"} <= {path.relative_to(job.folder).parts[0] for path in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.sweep
def test_a_logger_that_is_added_later_gets_the_earlier_steps(tmp_path, saved_model):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = resumable_config(tmp_path, saved_model("llama"))
    train_until(3, config)
    job = train(config, "loggers={tensorboard: {}}")

    assert "Changed since" not in job.output
    steps = [point.step for point in EventAccumulator(str(job.folder / "tensorboard")).Reload().Scalars("loss")]
    assert steps == list(range(1, 9))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loggers={tensorbord: {}}", "loggers: .*tensorboard"),
        ("loggers={tensorboard: {flush_interval: 0}}", r"loggers\.tensorboard\.flush_interval: .* a whole number"),
        ("loggers={wandb: {log_artifacts: true}}", "llmft sends no files to a logger"),
        ("loggers={wandb: {init_kwargs: {nmae: x}}}", r"loggers\.wandb: cannot start .*nmae"),
        ("loggers={mlflow: {experiment: x}}", r"loggers\.mlflow\.experiment"),
    ],
)
def test_a_wrong_logger_is_refused_before_the_run_starts(override, message, tmp_path, saved_model):
    with pytest.raises(ConfigError, match=message):
        train(resumable_config(tmp_path, saved_model("llama")), override, ranks=2)
    assert not (tmp_path / "run/run.json").exists()
