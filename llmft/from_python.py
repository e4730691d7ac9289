"""`llmft.train`: a job from a script or a notebook. It imports torch only when it is called."""

import gc
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from llmft.config import Config, checked, load_config
from llmft.config.types import Count
from llmft.report.results import Result
from llmft.runtime import ConfigError, RunError, signals
from llmft.runtime.console import quieten_libraries
from llmft.runtime.lifetime import WRONG_INPUT
from llmft.runtime.notebook import NotebookBar, is_in_notebook

_PROGRESS = re.compile(r"step (\d+)/(\d+)  loss ")


def train(
    path_or_dict: str | os.PathLike | Mapping[str, Any], overrides: Sequence[str] = (), nproc: int | None = None
) -> Result:
    """Runs the job, or goes on with it. `overrides` are `key=value`. By default there is one rank a GPU, or one.

    One rank runs in this process, and so can use classes that are defined here. Several run in processes of their own.
    """
    # They are read once more for the ranks, which a generator would not survive.
    overrides = list(overrides) if isinstance(overrides, Iterator) else overrides
    is_list = isinstance(overrides, Iterable) and not isinstance(overrides, str | Mapping)
    if not is_list or not all(isinstance(override, str) for override in overrides):
        raise ConfigError("overrides: give a list of key=value, such as ['optimizer.lr=1e-4'].")
    source = _plain(path_or_dict) if isinstance(path_or_dict, Mapping) else Path(path_or_dict)
    config = load_config(source, overrides)
    checked(nproc, Count | None, "nproc")
    # The caller's way of showing warnings is theirs again afterwards.
    with warnings.catch_warnings():
        quieten_libraries()
        _train(config, source, overrides, nproc)
    return Result.of(config)


def _train(config: Config, source: Path | dict[str, Any], overrides: Sequence[str], nproc: int | None) -> None:
    with signals.keeping_handlers():
        # It imports Composer, which replaces them.
        from llmft.parallel import ranks
    import torch

    if launched := int(os.environ.get("WORLD_SIZE", 0)):
        if nproc not in (None, launched):
            raise ConfigError(f"nproc: this process is one of {launched} ranks already; leave nproc out.")
        return _train_here(config)
    ranks.require_gpus(nproc := nproc or max(1, torch.cuda.device_count()))
    if nproc > 1:
        return _train_in_processes(source, overrides, nproc)
    earlier_variables = set(os.environ)
    try:
        _train_here(config)
    finally:
        # Composer has made this process a job's only rank, which the next job would take it for.
        for name in set(os.environ) - earlier_variables:
            del os.environ[name]
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _plain(values: Any) -> dict[str, Any]:
    """With paths as text, and numpy's numbers as Python's."""

    def simpler(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise ConfigError(
            f"config: it holds a {type(value).__name__}; use what YAML can hold, and name code by its import path."
        )

    return json.loads(
        json.dumps(OmegaConf.to_container(values) if OmegaConf.is_config(values) else dict(values), default=simpler)
    )


def _train_here(config: Config) -> None:
    import torch

    from llmft.parallel.nodes import roll_call
    from llmft.training.recipe import Recipe

    roll_call(config)
    cap = torch.cuda.is_available() and torch.cuda.get_per_process_memory_fraction()
    try:
        Recipe(config).run()
    except signals.Stopped:
        raise KeyboardInterrupt from None
    finally:
        # The next job finds the memory, and the compiler's count of graphs, as the first did.
        signals.stop_requests.times.clear()
        torch.compiler.reset()
        gc.collect()
        if cap:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_per_process_memory_fraction(cap)


def _train_in_processes(source: Path | dict[str, Any], overrides: Sequence[str], nproc: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(source, dict):
            OmegaConf.save(source, source := Path(folder, "config.yaml"))
        command = [sys.executable, "-m", "llmft", "train", "-n", str(nproc), str(source.absolute()), *overrides]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONUNBUFFERED": "1"}
        # On a terminal the job draws its own bar. A notebook's variables claim one.
        outputs: dict[str, Any] = {"stderr": subprocess.PIPE}
        if not sys.stdout.isatty():
            outputs, environment["TERM"] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}, "dumb"
        with subprocess.Popen(command, env=environment, text=True, errors="replace", **outputs) as job:
            try:
                error = _relay(job.stdout or job.stderr)
            except KeyboardInterrupt:
                job.send_signal(signal.SIGINT)
                _relay(job.stdout or job.stderr)
                raise
    if job.returncode == signals.STOPPED:
        raise KeyboardInterrupt
    if job.returncode:
        raise (ConfigError if job.returncode == WRONG_INPUT else RunError)(
            error or "the job has failed, as it says above."
        )


def _relay(lines: Any) -> str | None:
    """Shows a job's output. Returns its error, if it has one."""
    bar, error = NotebookBar() if is_in_notebook() else None, None
    for line in lines:
        if bar and (progress := _PROGRESS.match(line)):
            bar.show(int(progress[1]), int(progress[2]), line.strip())
        elif line.startswith("error: ") and error is None:
            error = line.removeprefix("error: ").strip()
        else:
            print(line, end="", flush=True)
    return error
