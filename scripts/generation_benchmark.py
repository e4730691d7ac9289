"""Races GRPO against TRL's, and a task against batched `generate`, on one GPU, each in a process of its own."""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from benchmarking.answers.work import ANSWER_WORKS, AnswerWork
from benchmarking.stopwatch import Stopwatch

# Name: the module, its function and that one's arguments.
CONTENDERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llmft-grpo": ("with_llmft", "grpo", {}),
    "trl-grpo": ("with_peers", "grpo", {}),
    "trl-grpo-continuous": ("with_peers", "grpo", {"batches_continuously": True}),
    "llmft-task": ("with_llmft", "evaluate", {}),
    "generate-one-batch": ("with_peers", "evaluate", {}),
    "generate-two-batches": ("with_peers", "evaluate", {"batches": 2}),
}


def measure(contender: str, work: AnswerWork, steps: int) -> dict[str, Any]:
    """The means over a task, or over the steps after the first."""
    (module, function, arguments), stopwatch = CONTENDERS[contender], Stopwatch(steps)
    with tempfile.TemporaryDirectory() as folder:
        run = getattr(importlib.import_module(f"benchmarking.answers.{module}"), function)
        run(work, Path(folder), stopwatch, **arguments)
    tokens, seconds = map(statistics.fmean, zip(*stopwatch.steps[1:], strict=True))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return {"device": device, "seconds": seconds, "tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=ANSWER_WORKS, default="1b")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--steps", type=int, default=3, help="of GRPO; the first is not timed")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be 2 or more")
    lines = ["| Contender | Device | Seconds | Tokens written |", "|---" * 4 + "|"]
    for name in arguments.contenders:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                result = process.submit(measure, name, ANSWER_WORKS[arguments.work], arguments.steps).result()
                lines.append("| {} | {device} | {seconds:.2f} | {tokens:,.0f} |".format(name, **result))
            except Exception as error:
                print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr)
    print("\n".join(lines))


if __name__ == "__main__":
    main()
