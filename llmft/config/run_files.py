"""What a run writes into its `save_folder`: the names, and the format version of the small files."""

from pathlib import Path

FORMAT_VERSION = 1
CONFIG, STATUS, STARTS, SAMPLES, METRICS = "config.yaml", "run.json", "starts.jsonl", "samples.jsonl", "metrics.jsonl"
LOGGER_IDS, CHECKPOINTS, EXPORT, PAGE = "loggers.json", "checkpoints", "hf", "report.html"
REFERENCE, ANSWERS = "reference", "answers"
SMALL_FILES = frozenset([CONFIG, STATUS, STARTS, SAMPLES, METRICS, LOGGER_IDS])
_ALL = SMALL_FILES | {CHECKPOINTS, EXPORT, PAGE, REFERENCE, ANSWERS, "mlflow", "tensorboard", "wandb"}


def is_from_a_run(file: Path) -> bool:
    """A run is known by its status, together with its config."""
    return any(
        path.name in _ALL and all(path.with_name(name).exists() for name in (STATUS, CONFIG))
        for path in (file, *file.parents)
    )
