"""Races llmft against TRL on pairs and with a teacher, on one GPU, each in a process of its own."""

import argparse
import importlib
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from benchmarking.pairs.work import PAIR_WORKS, PairWork
from benchmarking.stopwatch import Stopwatch


def runs_of(work: PairWork) -> dict[str, tuple[str, dict[str, Any]]]:
    runs: dict[str, tuple[str, dict[str, Any]]] = {"llmft": ("with_llmft", {})}
    for size in work.batch_sizes:
        runs[f"TRL, {size} a microbatch"] = "with_trl", {"batch_size": size}
        if work.objective == "dpo":
            runs[f"TRL, {size} a microbatch, precomputed"] = "with_trl", {"batch_size": size, "precomputes": True}
    return runs


def measure(work: PairWork, module: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """One epoch, with the reference's pass, but without the start and the step that warms up."""
    stopwatch, on_gpu = Stopwatch(1 + work.steps), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        train = importlib.import_module(f"benchmarking.pairs.{module}").train
        reference_seconds = train(work, Path(folder), stopwatch, **arguments)
    seconds = reference_seconds + sum(seconds for _, seconds in stopwatch.steps[1:])
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "rows_per_second": work.steps * work.rows_per_step / seconds,
        "reference_share": reference_seconds / seconds,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=PAIR_WORKS, default="dpo-1b")
    work = PAIR_WORKS[parser.parse_args().work]
    lines = ["| Contender | Device | Rows/s | Of the time in the reference's own pass | Peak GiB |", "|---" * 5 + "|"]
    for name, run in runs_of(work).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                device, rate, share, peak = process.submit(measure, work, *run).result().values()
                lines.append(f"| {name} | {device} | {rate:.1f} | {share:.0%} | {peak:.1f} |")
            except torch.OutOfMemoryError:
                print(f"{name} does not fit.", file=sys.stderr)
    print("\n".join(lines))


if __name__ == "__main__":
    main()
