"""A peer's whole job as a command. It leaves a `metrics.jsonl` with the keys that llmft's has."""

import dataclasses
import importlib
import json
import sys
from pathlib import Path
from typing import Any


def run(peer: str, work: str, tokens: int, inputs: str, folder: str, max_bytes: int | None, **options: Any) -> None:
    # First, since Unsloth must be imported before the libraries that it patches.
    module = importlib.import_module(f"benchmarking.with_{peer}")
    import torch

    from benchmarking.stopwatch import Stopwatch
    from benchmarking.work import WORKS

    if max_bytes is not None and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(max_bytes / torch.cuda.mem_get_info()[1])
    rows = list(map(json.loads, Path(inputs, "train.jsonl").read_text().splitlines()))
    own, stopwatch = dataclasses.replace(WORKS[work], microbatch_sizes=(tokens,)), Stopwatch(len(rows))
    module.whole_job(own, rows, Path(inputs, "model"), Path(folder), stopwatch, **options)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
    records = ({"tokens_per_second": count / seconds, "peak_memory_bytes": peak} for count, seconds in stopwatch.steps)
    Path(folder, "metrics.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
