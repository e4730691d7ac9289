"""Evaluate a model on a config's sets and tasks."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from llmft.cli import train
from llmft.config import load_config
from llmft.config.run_files import ANSWERS, METRICS
from llmft.config.validate import check_location
from llmft.runtime import ConfigError, RunError, explained
from llmft.runtime.scratch import scratch_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--model", metavar="RUN_OR_FOLDER", help="default: the config's own, as it is before training")
    parser.add_argument("--json", action="store_true", help="print a list of the lines that metrics.jsonl would get")
    parser.add_argument("--answers", metavar="DIR", type=Path, help="a new folder for the tasks' answers and scores")


def run(arguments: argparse.Namespace) -> int:
    if os.path.isdir(arguments.config):
        raise ConfigError(f"{arguments.config}: it is a folder; run `llmft eval CONFIG --model {arguments.config}`.")
    config, model = load_config(arguments.config, arguments.overrides, trains=False), arguments.model
    if not config.evaluations():
        raise ConfigError("eval_loader: there is nothing to evaluate on; set it, or eval_tasks, or a holdout.")
    if arguments.answers and (not config.eval_tasks or arguments.answers.exists()):
        problem = "exists already; name a new folder" if config.eval_tasks else "would stay empty; set eval_tasks"
        raise ConfigError(f"--answers: {arguments.answers} {problem}.")
    check_location(model or "", "--model")
    # Imported only now, so that a wrong config fails at once.
    from llmft.run.records import described, read_records
    from llmft.run.result import local_result

    folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
    with _only_results_on_standard_output():
        if model is not None and (os.path.exists(model) or "://" in model):
            model = str(local_result(model, "--model", None, config.model.trust_remote_code)[0])
        if status := train.start_ranks(arguments, "llmft.launch.evaluating_rank", str(folder), model, trains=False):
            return status
    records = read_records((folder / METRICS).read_bytes())[0]
    print(json.dumps(records) if arguments.json else "\n".join(map(described, records)))
    if arguments.answers:
        with explained(f"--answers: cannot write {arguments.answers}", "name another folder", OSError, RunError):
            shutil.copytree(folder / ANSWERS, arguments.answers)
    return 0


@contextlib.contextmanager
def _only_results_on_standard_output() -> Iterator[None]:
    """By the descriptor, which the ranks inherit."""
    own = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(own, 1)
        os.close(own)
